"""What a rank can learn about its surroundings without asking another."""

import os
import socket
from pathlib import Path

from decentsgd.errors import InputError


def switch(name: str) -> bool | None:
    """Read an on/off environment variable; None when it is not set."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise InputError(f"{name} is {value!r}; set it to 0 or 1")
    return value == "1" if value else None


def host_identity() -> str:
    """Equal on ranks that share a loopback interface.

    Cloned machines can have one name, and differ in the boot id. Containers can have one name and one boot
    id, and differ in the network namespace.
    """
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
    boot_id = boot.read_text().strip() if boot.exists() else ""
    return f"{socket.gethostname()} {boot_id} {namespace.stat().st_ino if namespace.exists() else 0}"
