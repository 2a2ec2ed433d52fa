"""CHOCO with a user's own codec, whose messages differ in size. test_gossip.py has the built-in ones."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import dense
from decentsgd import Gossip, InputError, NonFinite, simulate
from decentsgd.algorithms import Algorithm, Choco
from decentsgd.codecs import Codec
from dense import Vector, assert_row, train
from examples.own_codec import Threshold


def above_threshold(v):
    return np.where(np.abs(v) >= min(1.5 * np.sqrt(np.mean(v**2)), np.abs(v).max()), v, 0)


@pytest.mark.virtual(3)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("schedule", ["fixed", "matcha"])
def test_it_follows_the_dense_recurrence_across_a_resume(comm, schedule, overlap):
    def start(factor):
        return Gossip(
            model, "ring", schedule, budget=0.7, algorithm=Choco(Threshold(factor)), overlap=overlap
        )

    model = Vector()
    with start(1.5) as gossip:
        train(gossip, model, comm, range(5))
        state, weights = copy.deepcopy((gossip.state_dict(), model.state_dict()))
    with start(2) as gossip, pytest.raises(InputError, match=r"Threshold\(factor=1.5\)"):
        gossip.load_state_dict(state)
    with start(1.5) as gossip:
        model.load_state_dict(weights)
        gossip.load_state_dict(state)
        train(gossip, model, comm, range(5, 9))
    assert_row(model, dense.recurrence(gossip.schedule, 3, 9, dense.choco(above_threshold), overlap), comm)


@pytest.mark.virtual(3)
def test_the_real_sizes_are_counted(comm):
    with Gossip(model := Vector(), "ring", "fixed", algorithm=Choco(Threshold())) as gossip:
        model.x.data[: 2 * 10**comm.rank] += 1
        gossip.step()
    # Each of two neighbours gets an int32 and a float64 an entry, after a length and a header of 24 bytes.
    assert gossip.bytes_sent == 2 * (12 * 2 * 10**comm.rank + 8 + 24)


@pytest.mark.virtual(3)
def test_a_rule_may_exchange_tensors_of_any_length(comm):
    class Counting(Algorithm):
        def update(self, x, neighbours):
            mine = {peer: torch.arange(neighbours.rank * peer) for peer in neighbours.targets}
            heard.update(neighbours.exchange(mine, varying=True))

    heard = {}
    with Gossip(Vector(), "ring", "fixed", algorithm=Counting()) as gossip:
        gossip.step()
    expected = {peer: list(range(peer * comm.rank)) for peer in range(3) if peer != comm.rank}
    assert {peer: message.tolist() for peer, message in heard.items()} == expected


@pytest.mark.virtual(2)
def test_ranks_with_different_codecs_are_refused(comm):
    with pytest.raises(InputError, match="factor=2"):
        Gossip(Vector(), algorithm=Choco(Threshold(1 + comm.rank)))


@pytest.mark.virtual(2)
def test_a_nan_in_the_model_is_not_blamed_on_the_codec_and_stays_on_its_rank(comm):
    gossip = Gossip(model := Vector(), algorithm=Choco(Threshold()))
    if comm.rank == 1:
        model.x.data[3] = torch.nan
    with pytest.raises(NonFinite, match="rank 1 had NaN"):
        gossip.step()
    assert comm.rank == 1 or torch.equal(model.x, Vector().x)


@dataclass
class Faulty(Codec):
    fault: str

    def encode(self, x, random):
        if x.any() and self.fault == "exception":
            raise KeyError("oops")
        return x.numpy() if x.any() and self.fault == "array" else x

    def decode(self, message, like):
        return (
            {"shape": message[1:], "nan": message / 0}.get(self.fault, message) if message.any() else message
        )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exception", "Faulty.encode raised KeyError: 'oops' at .*test_choco.py:"),
        ("array", "Faulty.encode must return dense tensors, but gave an object of type ndarray"),
        ("shape", r"Faulty.decode returned .* shape \[202\], but must return .* shape \[203\]"),
        ("nan", "Faulty.decode returned NaN or infinity"),
    ],
)
def test_a_codec_that_fails_on_one_rank_ends_the_job_with_its_reason(fault, message, overlap):
    def program(world):
        with Gossip(model := Vector(), algorithm=Choco(Faulty(fault)), overlap=overlap) as gossip:
            model.x.data += world.rank == 1
            gossip.step()
            gossip.step()

    with pytest.raises(InputError, match=message):
        simulate(program, 3)
