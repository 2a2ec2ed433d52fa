"""A rank's connections, in a thread of their own, so that it answers while its program computes."""

import asyncio
import contextlib
import secrets
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decentsgd.comm.elastic import messages as m
from decentsgd.comm.elastic.access import Address
from decentsgd.comm.elastic.link import BROKEN, CONTROL, HANDSHAKE_S, Link, WrongSecret, dial, listen
from decentsgd.comm.elastic.member import Member
from decentsgd.comm.elastic.point import TICK_S, explain, refusal

STATE = 1  # the stream on which a newcomer is brought up to date
_LAST_WORDS_S = 1.0


class Settings(NamedTuple):
    point: Address
    secret: bytes
    min_ranks: int
    timeout: float
    own: Address = Address("", 0)


@dataclass(eq=False)
class Peer:
    """Messages are numbered in each stream, so that receives match them in the order of their starts."""

    link: Link | None = None
    #: Whether it has spoken on the link, and so has chosen the same one.
    answered: bool = False
    outbox: deque[tuple[int, memoryview]] = field(default_factory=deque)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    inbox: dict[tuple[int, int], bytearray] = field(default_factory=dict)
    arrived: Counter[int] = field(default_factory=Counter)
    claimed: Counter[int] = field(default_factory=Counter)
    unread_bytes: int = 0


class Network:
    """Runs one `Member`. Use it and `peers` only inside `acting()`, and wait for news on `changed`.

    A peer that has more than `most_bytes` waiting here is dropped.
    """

    def __init__(self, settings: Settings, hello: m.Hello, steps: int, most_bytes: int) -> None:
        self.settings, self._most_bytes = settings, most_bytes
        hello = hello._replace(token=secrets.token_hex(8))
        self.member = Member(hello, steps, self._to_point, self._to_peer)
        self.peers: dict[int, Peer] = {}
        self.changed = threading.Condition()
        #: When the program last called the library.
        self.active = time.monotonic()
        #: Why the meeting point cannot be reached, while it cannot.
        self.trouble: str | None = None
        self._point: Link | None = None
        self._server: asyncio.Server | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self.thread = threading.Thread(target=self._run, name="decentsgd-network", daemon=True)
        self.thread.start()

    @contextlib.contextmanager
    def acting(self) -> Iterator[Member]:
        with self.changed:
            self.member.advance(time.monotonic())
            yield self.member
            for rank in self.member.heard.keys() - self.peers.keys():
                self.peers[rank] = Peer()
                self.soon(self._spawn, self._dial_peer, rank)
            self.changed.notify_all()

    def send(self, rank: int, stream: int, data: memoryview) -> None:
        """The data must stay as it is."""
        with self.changed:
            if rank in self.member.heard and (peer := self.peers.get(rank)):
                peer.outbox.append((stream, data))
                self.soon(peer.wake.set)

    def leave(self, cause: str) -> None:
        with self.acting() as member:
            member.leave(cause)

    def soon(self, call: Callable[..., object], *arguments: object) -> None:
        """Have the network's thread make a call. A signal handler may use this."""
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(call, *arguments)

    def _spawn(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        self._tasks.add(task := self._loop.create_task(work(*arguments)))
        task.add_done_callback(self._tasks.discard)

    def _to_point(self, message: Any) -> None:
        if self._point is not None:
            self.soon(self._point.post, message)

    def _to_peer(self, rank: int, message: Any) -> None:
        self.send(rank, CONTROL, memoryview(m.pack(message)))

    def _run(self) -> None:
        try:
            with self._runner:
                self._runner.run(self._tick())
        finally:
            with self.acting() as member:
                member.hear_point(m.Dismissal(m.REFUSED, "its network thread has failed"))

    async def _tick(self) -> None:
        """Send heartbeats until the attempt ends. Then wait for the peers to hang up, so none lacks data."""
        self._spawn(self._keep_point)
        while self.member.end is None or any(peer.link for peer in list(self.peers.values())):
            with self.acting() as member:
                if member.end is None:
                    member.beat(time.monotonic() - self.active)
                elif self._server is not None:  # the next attempt may need the same port
                    self._server.close()
                for rank, peer in self.peers.items():
                    if peer.link and rank not in member.heard:
                        peer.link.close()
            await asyncio.sleep(TICK_S)
        if self._server is not None:
            self._server.close()
        latest = time.monotonic() + _LAST_WORDS_S
        while self._point and self.member.end.kind == m.LEFT and time.monotonic() < latest:
            await asyncio.sleep(0.01)

    async def _keep_point(self) -> None:
        settings = self.settings
        while self.member.end is None:
            try:
                with contextlib.closing(await dial(settings.point, settings.secret)) as link:
                    await self._follow_point(link)
            except BROKEN as error:
                self._point, self.trouble = None, explain(error)
                if isinstance(error, WrongSecret) and self.member.view is None:
                    self._give_up(refusal(settings.point, error))
            await asyncio.sleep(TICK_S)

    async def _follow_point(self, link: Link) -> None:
        if self._server is None:
            own = self.settings.own
            address = own._replace(host=link.host("sockname"))
            if own.host and address.is_loopback:  # the meeting point is reached through a tunnel
                address = own
            try:
                self._server = await listen(address, self.settings.secret, self._greet)
            except OSError as error:
                return self._give_up(f"it cannot listen at {address}: {explain(error)}")
            port = self._server.sockets[0].getsockname()[1]
            self.member.hello = self.member.hello._replace(host=own.host, port=port)
        with self.acting() as member:
            self._point, self.trouble = link, None
            member.introduce()
        while True:
            async with asyncio.timeout(self.settings.timeout):
                message = await link.read_message()
            with self.acting() as member:
                member.hear_point(message)

    def _give_up(self, reason: str) -> None:
        with self.acting() as member:
            member.hear_point(m.Dismissal(m.REFUSED, reason))

    async def _dial_peer(self, rank: int) -> None:
        """Both ranks dial, so one of them may be behind a firewall."""
        while rank in self.member.heard and (entry := self.member.entries.get(rank)):
            if self.peers[rank].link:
                return
            with contextlib.suppress(*BROKEN):
                address = Address(entry.host, entry.port)
                with contextlib.closing(await dial(address, self.settings.secret)) as link:
                    link.post(m.Greeting(self.member.hello.token, entry.token))
                    await self._greet(link, answer=False)
            await asyncio.sleep(TICK_S)

    async def _greet(self, link: Link, answer: bool = True) -> None:
        """Both ranks dial, so there may be two links. The higher rank picks one, by speaking on it first."""
        greeting, member = await asyncio.wait_for(link.read_message(), HANDSHAKE_S), self.member
        known = {m.Greeting(each.token, member.hello.token): each.rank for each in member.entries.values()}
        if not isinstance(greeting, m.Greeting) or (rank := known.get(greeting, -1)) not in member.heard:
            return
        if answer:
            link.post(m.Greeting(greeting.to, greeting.token))
        if rank > member.rank:
            await asyncio.wait_for(link.read_message(), self.settings.timeout)
        if (peer := self.peers[rank]).link is None and rank in member.heard:
            peer.link = link
            link.post(m.Beat(member.steps, 0))
            await self._follow_peer(rank, peer, link)

    async def _follow_peer(self, rank: int, peer: Peer, link: Link) -> None:
        writing, cause = self._loop.create_task(self._write(peer, link)), m.DIED
        try:
            while rank in self.member.heard:
                stream, whole = await link.read_frame()
                with self.acting() as member:
                    peer.answered = True
                    member.hear_peer(rank, m.unpack(whole) if stream == CONTROL and whole else None)
                    if stream != CONTROL and whole is not None and rank in member.heard:
                        peer.inbox[stream, peer.arrived[stream]] = whole
                        peer.arrived[stream] += 1
                        peer.unread_bytes += sys.getsizeof(whole)
                if peer.unread_bytes + link.unfinished > self._most_bytes:
                    raise m.BadMessage("too much has come")
        except m.BadMessage:
            cause = m.DAMAGED
        finally:
            writing.cancel()
            with self.acting() as member:
                member.lose(rank, cause)
                peer.link = None
                peer.outbox.clear()

    async def _write(self, peer: Peer, link: Link) -> None:
        with contextlib.suppress(*BROKEN):  # the reader notices too
            while True:
                peer.wake.clear()
                while peer.outbox:
                    stream, data = peer.outbox.popleft()
                    while not (stream == STATE and self.member.end):
                        data = link.write_frame(stream, data)
                        await link.drain()
                        if not data:
                            break
                await peer.wake.wait()
