"""A TCP connection whose two ends have proved the secret. It is not encrypted.

Until the proof, only a few bytes of fixed length are read. After it, a message travels in frames of bounded
size, each with an HMAC that also covers its place in the connection. So no frame can be forged, damaged,
repeated or left out unnoticed, and memory is taken only for bytes that have arrived.
"""

import asyncio
import hmac
import os
import secrets
import struct
import weakref
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from decentsgd.comm.elastic.access import Address
from decentsgd.comm.elastic.messages import BadMessage, pack, unpack

CONTROL = 0  # the stream of `messages`
HANDSHAKE_S = 5.0
_MAGIC = b"decentsgd meet 1"
_NONCE = _MAC = 32
_HEADER = struct.Struct("<II?")  # the stream, the frame's length, and whether it ends a message
_FRAME_BYTES = 2**18
_CONTROL_BYTES = 2**24
_MOST_STRANGERS = 128

_sockets: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class WrongSecret(ConnectionError):
    pass


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._keys = b"", b""  # for sending and for receiving
        self._sent, self._received = count(), count()
        self._parts: dict[int, bytearray] = {}
        #: The bytes of messages that have not arrived whole.
        self.unfinished = 0
        _sockets[self] = writer.get_extra_info("socket")

    def host(self, end: str) -> str:
        """That of the "sockname" or of the "peername"."""
        return str(self._writer.get_extra_info(end)[0])

    async def prove(self, secret: bytes, dialled: bool) -> None:
        """The end that dialled proves the secret first, so a stranger who calls learns nothing."""
        reader, write, mine = self._reader, self._writer.write, secrets.token_bytes(_NONCE)
        write(_MAGIC + mine)
        if await reader.readexactly(len(_MAGIC)) != _MAGIC:
            raise BadMessage("what answers there is not decentsgd, or is another version of it")
        theirs = await reader.readexactly(_NONCE)
        nonces = mine + theirs if dialled else theirs + mine

        def derive(purpose: bytes, of_dialler: bool) -> bytes:
            return hmac.digest(secret, purpose + bytes([of_dialler]) + nonces, "sha256")

        if dialled:
            write(derive(b"proof", True))
        proved = hmac.compare_digest(await reader.readexactly(_MAC), derive(b"proof", not dialled))
        if not dialled:
            write(derive(b"proof", False) if proved else bytes(_MAC))
        if not proved:
            raise WrongSecret("it has another secret")
        self._keys = derive(b"frame", dialled), derive(b"frame", not dialled)

    def post(self, message: Any) -> None:
        """Queue a message of the protocol."""
        data = memoryview(pack(message))
        while data := self.write_frame(CONTROL, data):
            pass

    def write_frame(self, stream: int, data: memoryview) -> memoryview:
        """Queue the next frame of a message, and return the rest."""
        body, rest = data[:_FRAME_BYTES], data[_FRAME_BYTES:]
        header = _HEADER.pack(stream, len(body), not rest)
        if not self._writer.is_closing():
            self._writer.write(b"".join((header, body, _mac(self._keys[0], next(self._sent), header, body))))
        return rest

    async def drain(self) -> None:
        await self._writer.drain()
        await asyncio.sleep(0)  # a fast link would keep the other links waiting

    async def read_frame(self) -> tuple[int, bytearray | None]:
        """The frame's stream, and the whole message if this frame ends it."""
        header = await self._reader.readexactly(_HEADER.size)
        stream, length, is_last = _HEADER.unpack(header)
        if length > _FRAME_BYTES:
            raise BadMessage("a frame is too long")
        frame = memoryview(await self._reader.readexactly(length + _MAC))
        body, mac = frame[:length], frame[length:]
        if not hmac.compare_digest(mac, _mac(self._keys[1], next(self._received), header, body)):
            raise BadMessage("a frame is damaged")
        whole = self._parts.setdefault(stream, bytearray())
        whole += body
        if stream == CONTROL and len(whole) > _CONTROL_BYTES:
            raise BadMessage("a message is too long")
        self.unfinished += length - len(whole) * is_last
        return stream, self._parts.pop(stream) if is_last else None

    async def read_message(self) -> Any:
        """On a link that carries only the protocol."""
        while True:
            stream, whole = await self.read_frame()
            if stream != CONTROL:
                raise BadMessage("data came in place of a message")
            if whole is not None:
                return unpack(whole)

    def close(self) -> None:
        self._writer.transport.abort()


#: What a link raises when it breaks. It includes a timeout, a wrong secret and a bad message.
BROKEN = (OSError, EOFError)


async def dial(address: Address, secret: bytes, seconds: float = HANDSHAKE_S) -> Link:
    async with asyncio.timeout(seconds):
        link = Link(*await asyncio.open_connection(*address, limit=2 * _FRAME_BYTES))
        try:
            await link.prove(secret, dialled=True)
        except BaseException:
            link.close()
            raise
    return link


async def listen(address: Address, secret: bytes, serve: Callable[[Link], Awaitable[None]]) -> asyncio.Server:
    """Call `serve` for each caller who proves the secret. Strangers who linger make way for later ones."""
    strangers: dict[Link, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        strangers[link := Link(reader, writer)] = None
        if len(strangers) > _MOST_STRANGERS:
            del strangers[oldest := next(iter(strangers))]
            oldest.close()
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await link.prove(secret, dialled=False)
            strangers.pop(link, None)
            await serve(link)
        except (*BROKEN, asyncio.CancelledError):  # asyncio would print a handler that ends cancelled
            pass
        finally:
            strangers.pop(link, None)
            link.close()

    server = await asyncio.start_server(answer, *address, limit=2 * _FRAME_BYTES)
    _sockets[server] = server.sockets[0]
    return server


def _mac(key: bytes, number: int, header: bytes, body: memoryview) -> bytes:
    mac = hmac.new(key, number.to_bytes(8, "little") + header, "sha256")
    mac.update(body)
    return mac.digest()


def _let_go_of_sockets() -> None:
    """A DataLoader's workers would hold a killed rank's connections open, and so hide its death."""
    if descriptors := {each.fileno() for each in _sockets.values() if each is not None} - {-1}:
        with open(os.devnull, "rb") as nothing:
            for descriptor in descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_let_go_of_sockets)
