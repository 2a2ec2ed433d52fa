"""What strangers, damaged bytes and wrong addresses meet with."""

import asyncio
import contextlib
import pickle
import random
import socket
import struct

import pytest

import decentsgd
from decentsgd import meet
from decentsgd.comm.elastic import link as links
from decentsgd.comm.elastic import messages, point
from decentsgd.comm.elastic.access import Address, read_secret

SECRET = b"the secret of these tests"
HELLO = messages.Hello("token", "", 1, 2, 30.0, {"model": ["a"]}, "", "")


def with_point(talk):
    """Run `talk(address)` beside a meeting point, which must still answer afterwards. Returns its listing."""

    async def both():
        ready = asyncio.get_running_loop().create_future()
        server = asyncio.create_task(point.serve(Address("127.0.0.1", 0), SECRET, ready.set_result, print))
        await asyncio.wait_for(talk(address := await ready), 60)
        rows = await point.ask(address, SECRET, 60)
        assert not server.done()
        return rows

    return asyncio.run(both())


async def hangs_up(link):
    with pytest.raises(links.BROKEN):
        while True:
            await link.read_message()


def test_a_stranger_is_told_nothing_and_changes_nothing(caplog):
    noise = random.Random(0).randbytes(2**20)

    async def talk(address):
        for sent in (noise, b"GET / HTTP/1.1\r\n\r\n", pickle.dumps(HELLO), links._MAGIC + noise):
            reader, writer = await asyncio.open_connection(*address)
            writer.write(sent)
            with contextlib.suppress(ConnectionError):
                assert not (await reader.read())[len(links._MAGIC) + 32 :].strip(b"\0")
            writer.close()
        with pytest.raises(links.WrongSecret):
            await links.dial(address, b"a guess", 60)

    assert with_point(talk) == [] and not caplog.records


def test_strangers_who_say_nothing_do_not_keep_ranks_out(monkeypatch):
    monkeypatch.setattr(links, "_MOST_STRANGERS", 3)

    async def talk(address):
        callers = [await asyncio.open_connection(*address) for _ in range(6)]
        await callers[0][0].read()  # it has had to make way
        (await links.dial(address, SECRET, 60)).close()

    with_point(talk)


@pytest.mark.parametrize(
    "fault", ["a flipped bit", "a repeat", "a huge length", "an endless message", "a wrong field"]
)
def test_a_damaged_message_ends_only_its_own_connection(fault, caplog):
    async def talk(address):
        sound, link = [await links.dial(address, SECRET, 60) for _ in range(2)]
        sound.post(HELLO)
        sound.post(messages.Report(None, 7, False, False, [], [], ""))
        assert await sound.read_message() == messages.Waiting(1)
        frames, write = [], link._writer.write
        link._writer.write = frames.append
        link.post(HELLO._replace(token="another", port="1" if fault == "a wrong field" else 1))
        if fault == "a flipped bit":
            frames = [frames[0].replace(b"another", b"anothes")]
        elif fault == "a repeat":
            frames *= 2
        elif fault == "a huge length":
            frames = [struct.pack("<II?", 0, 2**32 - 1, True)]
        elif fault == "an endless message":
            link.post(HELLO._replace(host="x" * 2**24))
        write(b"".join(frames))
        await hangs_up(link)
        talk.kept = sound

    assert [(row.state, row.steps) for row in with_point(talk)] == [("waiting", 7)] and not caplog.records


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '["Hello"]',
        '["Nobody",[]]',
        '["Beat",[1,NaN]]',
        '["Beat",[true,0]]',
        '["Beat",[-1,0]]',
        "[" * 10**5,
    ],
    ids=lambda text: text[:20],
)
def test_only_whole_messages_of_the_right_types_are_read(text):
    assert messages.unpack(messages.pack(HELLO)) == HELLO
    with pytest.raises(messages.BadMessage):
        messages.unpack(text.encode())


def test_an_address_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.delenv("DECENTSGD_SECRET", raising=False)
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{nobody.getsockname()[1]}"
        with pytest.raises(decentsgd.PeerTimeout, match=f"meeting point at {address} within 1 s"):
            decentsgd.init(meet=address, timeout=1)
        assert meet.main([address]) == 2  # the port is taken


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"meet": "127.0.0.1"}, "meet must be HOST:PORT"),
        ({"meet": "tcp://127.0.0.1:1"}, "meet must be HOST:PORT"),
        ({"meet": "127.0.0.1:99999"}, "meet must be HOST:PORT"),
        ({"meet": 29400}, "meet must be HOST:PORT"),
        ({"meet": "127.0.0.1:1", "min_ranks": 0}, "min_ranks must be a whole number"),
        ({"meet": "127.0.0.1:1", "timeout": float("nan")}, "timeout must be from 1"),
        ({"min_ranks": 2}, "no effect without meet"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(decentsgd.InputError, match=words):
        decentsgd.init(**arguments)


@pytest.mark.parametrize("secret", ["", "too short"])
def test_off_loopback_a_secret_is_needed(secret, monkeypatch):
    monkeypatch.setenv("DECENTSGD_SECRET", secret)
    assert read_secret(Address("::1", 1), Address("localhost", 1)) == secret.encode()
    with pytest.raises(decentsgd.InputError, match="DECENTSGD_SECRET must hold a secret of at least 16"):
        read_secret(Address("127.0.0.1", 1), Address("a-name", 1))
