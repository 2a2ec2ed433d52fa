"""How often a round waits for the link, counted in messages that follow one another."""

import pytest
import torch

from decentsgd import Gossip, simulate
from decentsgd.comm.channel import Channel
from dense import Vector


@pytest.fixture
def trips(monkeypatch):
    """For each channel, the latencies paid so far: a message is there one trip after it has set out."""
    paid, start, wait = {}, Channel.start, Channel.wait

    def starting(self, *arguments, **options):
        transfers = start(self, *arguments, **options)
        for transfer in transfers:
            transfer.arrives = paid.setdefault(self, 0) + 1
        return transfers

    def waiting(self, transfers, *arguments):
        paid[self] = max([paid.get(self, 0), *(transfer.arrives for transfer in transfers)])
        return wait(self, transfers, *arguments)

    monkeypatch.setattr(Channel, "start", starting)
    monkeypatch.setattr(Channel, "wait", waiting)
    return paid


@pytest.mark.parametrize(
    ("millions", "options", "steps", "expected"),
    [
        (3, {}, 1, 2),
        (3, {"overlap": True}, 1, 2),
        (3, {"overlap": True, "budget": 1 / 2}, 2, 4),  # two slices
        (3, {"overlap": True, "budget": 1 / 4, "delay": 4}, 4, 2),
        (10, {"drift": 0.1}, 1, 16),  # eight slices
        (1, {"piece_bytes": 16}, 1, 5),  # one of its four units at a time
    ],
    ids=str,
)
def test_the_difference_wire_takes_two_trips_a_slice_however_long_that_is(
    trips, millions, options, steps, expected
):
    def program(world):
        optimizer = torch.optim.SGD((model := Vector(millions * 10**6, torch.float32)).parameters())
        with Gossip(model, optimizer=optimizer, wire="diff2", **options) as gossip:
            before = trips.get(gossip._channel, 0)
            for _ in range(steps):
                gossip.step()
            gossip.finish()
            assert gossip.bytes_sent == pytest.approx(millions * 10**6 * 2.125 / 8, rel=0.01)
            return trips[gossip._channel] - before

    assert simulate(program, 2) == [expected] * 2
