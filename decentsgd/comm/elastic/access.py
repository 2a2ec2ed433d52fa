"""Addresses and the secret, as users give them."""

import ipaddress
import os
from typing import NamedTuple
from urllib.parse import urlsplit

from decentsgd.errors import InputError

SECRET, OWN_ADDRESS = "DECENTSGD_SECRET", "DECENTSGD_ADDRESS"
_SHORTEST_SECRET = 16  # whoever overhears a handshake can try guesses at leisure


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: object, name: str, needs_host: bool = True) -> Address:
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
        if port is not None and parts.netloc == text and "@" not in parts.netloc and (host or not needs_host):
            return Address(host, port)
    except ValueError:
        pass
    raise InputError(f"{name} must be HOST:PORT, such as 127.0.0.1:29400, not {text!r}")


def own_address() -> Address:
    """Where other ranks are to find this one. No host and port 0 leave that open."""
    return parse_address(os.environ.get(OWN_ADDRESS) or ":0", OWN_ADDRESS, needs_host=False)


def read_secret(*addresses: Address) -> bytes:
    """Spaces at its ends do not count, since a secret that is read from a file often ends a line."""
    secret = os.environ.get(SECRET, "").strip()
    for address in addresses:
        if address.host and not address.is_loopback and len(secret) < _SHORTEST_SECRET:
            raise InputError(
                f"other machines can reach {address}, so {SECRET} must hold a secret of at least "
                f"{_SHORTEST_SECRET} characters, the same on all; `openssl rand -hex 16` makes one"
            )
    return os.fsencode(secret)
