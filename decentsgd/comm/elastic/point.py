"""The meeting point on a network: its server, and a single question to it."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from decentsgd.comm.elastic.access import SECRET, Address
from decentsgd.comm.elastic.arbiter import Arbiter
from decentsgd.comm.elastic.link import BROKEN, HANDSHAKE_S, Link, WrongSecret, dial, listen
from decentsgd.comm.elastic.messages import BadMessage, Hello, Listing, Report, Row
from decentsgd.errors import InputError, PeerTimeout

TICK_S = 0.2
_FORGET_S = 60.0  # after which a silent connection is closed. A rank that lives dials again


async def serve(
    address: Address, secret: bytes, ready: Callable[[Address], None], say: Callable[[str], None]
) -> None:
    """Run until cancelled. `ready` is given the address once ranks can come."""
    links: dict[str, Link] = {}

    def send(token: str, message: Any) -> None:
        if token in links:
            links[token].post(message)

    async def attend(link: Link) -> None:
        message = await asyncio.wait_for(link.read_message(), _FORGET_S)
        if not isinstance(hello := message, Hello):
            arbiter.advance(time.monotonic())
            link.post(Listing(arbiter.listing()))
            await asyncio.wait_for(link.read_message(), _FORGET_S)  # until the caller hangs up
            return
        links[hello.token], message = link, hello._replace(host=hello.host or link.host("peername"))
        try:
            while links.get(hello.token) is link:
                arbiter.advance(time.monotonic())
                arbiter.hear(hello.token, message)
                if isinstance(message, Report) and message.goodbye:
                    return
                async with asyncio.timeout(max(_FORGET_S, hello.timeout)):
                    message = await link.read_message()
        finally:
            if links.get(hello.token) is link:
                del links[hello.token]
                arbiter.advance(time.monotonic())
                arbiter.close(hello.token)

    arbiter = Arbiter(time.time_ns(), time.monotonic(), send, say)
    try:
        server = await listen(address, secret, attend)
    except OSError as error:
        raise InputError(f"cannot listen at {address}: {explain(error)}") from None
    try:
        ready(address._replace(port=server.sockets[0].getsockname()[1]))
        while True:
            await asyncio.sleep(TICK_S)
            arbiter.advance(time.monotonic())
            arbiter.settle()
    finally:
        server.close()


async def ask(address: Address, secret: bytes, timeout: float) -> list[Row]:
    """Who is there. It keeps trying for `timeout` seconds, since the meeting point may be starting too."""
    reason = "no answer"
    try:
        async with asyncio.timeout(timeout):
            while True:
                try:
                    return await _ask_once(address, secret)
                except (WrongSecret, BadMessage) as error:
                    raise InputError(refusal(address, error)) from None
                except BROKEN as error:
                    reason = explain(error)
                await asyncio.sleep(TICK_S)
    except TimeoutError:
        raise PeerTimeout(
            f"cannot reach the meeting point at {address} within {timeout:g} s ({reason}); start it with "
            "`python -m decentsgd.meet HOST:PORT`, and let that port through any firewall"
        ) from None


def refusal(address: Address, error: Exception) -> str:
    advice = (
        f"give {SECRET} the same value everywhere" if isinstance(error, WrongSecret) else "check the address"
    )
    return f"cannot use the meeting point at {address}: {error}; {advice}"


def explain(error: BaseException) -> str:
    """Why a connection failed, without asyncio's numbers."""
    number = getattr(error, "errno", None) or 0
    text = os.strerror(number) if number > 0 else getattr(error, "strerror", None)
    return (text or ("it hung up" if isinstance(error, EOFError) else str(error)) or "no answer").lower()


async def _ask_once(address: Address, secret: bytes) -> list[Row]:
    link = await dial(address, secret)
    try:
        link.post(Listing([]))
        answer = await asyncio.wait_for(link.read_message(), HANDSHAKE_S)
    finally:
        link.close()
    if not isinstance(answer, Listing):
        raise BadMessage("what answers there is not a meeting point")
    return answer.rows
