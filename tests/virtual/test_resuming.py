"""`Gossip.resume`: on the same ranks or others, with the same options or others."""

import weakref

import numpy as np
import pytest
import torch

import dense
import release_1
from decentsgd import Gossip, InputError, simulate
from decentsgd.algorithms import Outer
from decentsgd.engine import traffic

STEPS, LENGTH = 5, 9000  # long enough to be streamed in slices
STREAMED = {"overlap": True, "delay": 3, "budget": 0.5}
PUSHED = {"graph": "star", "algorithm": "push-sum"}


class Rank:
    """Each step pulls the model a tenth of the way to `dense.pull`."""

    def __init__(self, world, **options):
        self.world, self.model = world, dense.Vector(LENGTH)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.gossip = Gossip(self.model, optimizer=self.optimizer, **options)

    @property
    def x(self):
        return self.model.x.detach().numpy().copy()

    def train(self, steps):
        for t in range(self.gossip.steps, self.gossip.steps + steps):
            pull = dense.pull(t, self.world.size, LENGTH)[self.world.rank]
            self.model.x.grad = torch.from_numpy(self.x - pull)
            self.optimizer.step()
            self.gossip.step()
        return self


def saved(ranks, steps=STEPS, **options):
    return simulate(lambda world: Rank(world, **options).train(steps).gossip.state_dict(), ranks)


def true_mean(ranks, steps=STEPS):
    """Mixing keeps the mean, so it follows the ranks' mean pull."""
    mean = dense.start(1, LENGTH)[0]
    for t in range(steps):
        mean = mean - 0.1 * (mean - dense.pull(t, ranks, LENGTH).mean(axis=0))
    return mean


REACH = {
    "all": lambda states, world: iter(states),
    "own": lambda states, world: states[world.rank] if world.rank < len(states) else [],
    "last has all": lambda states, world: states[::-1] * (world.rank == world.size - 1),
    "overlapping": lambda states, world: states[world.rank % 2 :: 2] + states[:1],
}


@pytest.mark.parametrize("reach", REACH)
def test_with_nothing_changed_it_is_exact_wherever_the_states_lie(reach):
    options = STREAMED | {"drift": 0.1, "outer": Outer(0.7, 0.5)}
    states = saved(4, **options)

    def program(world):
        straight, resumed = Rank(world, **options).train(STEPS + 6), Rank(world, **options)
        assert "exactly after step 5" in resumed.gossip.resume(REACH[reach](states, world))
        np.testing.assert_array_equal(resumed.train(6).x, straight.x)
        assert resumed.gossip.state_dict()["bytes_sent"] == straight.gossip.state_dict()["bytes_sent"]

    simulate(program, 4)


@pytest.mark.parametrize("reach", REACH)
def test_other_ranks_start_from_the_mean(reach):
    states = saved(4, **STREAMED)

    def program(world):
        rank = Rank(world, graph="ring")
        assert "exact mean of 4 ranks, now on 5" in rank.gossip.resume(REACH[reach](states, world))
        assert rank.gossip.steps == STEPS
        assert rank.gossip.bytes_sent == max(state["bytes_sent"] for state in states)
        np.testing.assert_allclose(rank.x, true_mean(4), rtol=0, atol=1e-14)

    simulate(program, 5)


@pytest.mark.parametrize(
    "options",
    [PUSHED, {"algorithm": "leader", "overlap": True}, {"algorithm": "leader", **STREAMED}],
    ids=["masses", "correction", "flights"],
)
def test_the_mean_counts_masses_and_what_is_in_flight(options):
    """The leader's corrections do not cancel, as those of plain mixing do."""

    def first(world):
        rank = Rank(world, **options)
        for _ in range(STEPS):
            dense.local_step(rank.model, rank.gossip.steps, world)
            rank.gossip.step(float(world.rank))
        state = rank.gossip.state_dict()
        rank.gossip.average()
        return state, rank.x

    def second(world):
        rank = Rank(world, **options)
        rank.gossip.resume(states)
        return rank.x

    states, means = zip(*simulate(first, 4), strict=True)
    assert np.abs(np.mean([state["parameters"]["x"].numpy() for state in states], 0) - means[0]).max() > 1e-3
    np.testing.assert_allclose(simulate(second, 3), means[:3], rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("before", "after"),
    [({"overlap": True}, {"budget": 0.3}), (STREAMED, {"traffic": 0.1, "overlap": True}), ({}, STREAMED)],
)
def test_with_other_options_each_rank_keeps_its_own_model(before, after):
    def program(world):
        old, new = Rank(world, **before).train(STEPS), Rank(world, **after).train(2)
        said = new.gossip.resume(state := old.gossip.state_dict())
        old.gossip.finish()
        np.testing.assert_array_equal(new.x, old.x)
        assert (new.gossip.steps, new.gossip.bytes_sent) == (STEPS, state["bytes_sent"])
        assert "nothing was reset" in said and ("in flight" in said) == bool(before)
        new.gossip.finish()  # nothing of its own two steps is left to arrive
        return new.x

    np.testing.assert_allclose(np.mean(simulate(program, 4), 0), true_mean(4), rtol=0, atol=1e-14)


def test_it_goes_on_along_the_new_schedule():
    states = saved(4)

    def program(world):
        rank = Rank(world, graph="ring", schedule="fixed", budget=0.5)
        rank.gossip.resume(states)
        return rank.train(6).x, rank.gossip.schedule

    ours, schedules = zip(*simulate(program, 4), strict=True)
    X = np.stack([state["parameters"]["x"].numpy() for state in states])
    for t in range(STEPS, STEPS + 6):
        X = X - 0.1 * (X - dense.pull(t, 4, LENGTH))
        for round_ in schedules[0].rounds_at(t):
            X = dense.mix(X, round_.arcs, t)
    np.testing.assert_allclose(ours, X, rtol=0, atol=1e-13)


def resumed_states(states, **options):
    def program(world):
        gossip = Rank(world, **options).gossip
        return gossip.resume(states), gossip.state_dict()

    said, now = zip(*simulate(program, len(states)), strict=True)
    assert len(set(said)) == 1
    return said[0], now


def test_the_drift_correction_carries_over_into_other_slices_and_the_outer_momentum_does_not():
    options = {"drift": 0.1, "outer": Outer(0.7, 0.5)}
    states = saved(4, **options)
    said, now = resumed_states(states, **options, **STREAMED | {"delay": 1})
    assert said.endswith("and the drift correction; the outer momentum was reset")
    for old, new in zip(states, now, strict=True):
        (whole,), parts = old["algorithm"], new["algorithm"]
        assert len(parts) == 2 and whole["_drift"]["c"].any() and whole["_outer"]["m"].any()
        assert torch.equal(torch.cat([part["_drift"]["c"] for part in parts]), whole["_drift"]["c"])
        assert not any(part["_outer"]["m"].any() for part in parts)


@pytest.mark.parametrize(
    ("before", "change", "key", "kept"),
    [
        (PUSHED, {"budget": 0.5}, "mass", True),
        ({"algorithm": "choco", "schedule": "fixed"}, {"overlap": True}, "pull", True),
        ({"algorithm": "choco", "schedule": "fixed"}, {"graph": "ring"}, "pull", False),
    ],
)
def test_a_rules_state_is_kept_only_where_it_still_holds(before, change, key, kept):
    states = saved(4, **before)
    said, now = resumed_states(states, **before | change)
    assert said.endswith("the rule's state; nothing was reset" if kept else "the rule's state was reset")
    for old, new in zip(states, now, strict=True):
        np.testing.assert_array_equal(new["algorithm"][0][key], old["algorithm"][0][key] * kept)


def test_a_state_outlives_the_settings_that_traffic_chose(monkeypatch):
    states = saved(4, traffic=0.05, graph="complete")
    monkeypatch.setattr(traffic, "_DRIFT", 0.04)
    with pytest.raises(InputError, match=r"drift 0.05, but this Gossip has 0.04.*resume\(\)"):
        simulate(
            lambda world: Rank(world, traffic=0.05, graph="complete").gossip.load_state_dict(
                states[world.rank]
            ),
            4,
        )
    said, now = resumed_states(states, traffic=0.05, graph="complete")
    assert "with another drift" in said
    torch.testing.assert_close([s["parameters"] for s in now], [s["parameters"] for s in states])


def test_survivors_states_need_none_from_the_dead():
    states = [state | {"dead": [1]} for state in saved(3)[::2]]

    def program(world):
        rank = Rank(world)
        assert "mean of 2 ranks, now on 3" in rank.gossip.resume(states)
        np.testing.assert_allclose(rank.x, sum(state["parameters"]["x"] for state in states) / 2, atol=1e-15)

    simulate(program, 3)


UNEQUAL = [2, 0, 1, 0, 2, 0]


def saved_in_sites(labels, **options):
    """The states, each rank's model once all has arrived, and the mean."""

    def program(world):
        rank = Rank(world, site=labels[world.rank], **options).train(STEPS)
        state = rank.gossip.state_dict()
        rank.gossip.finish()
        own = rank.x
        rank.gossip.average()
        return state, own, rank.x

    return zip(*simulate(program, len(labels)), strict=True)


@pytest.mark.parametrize(
    ("options", "labels"),
    [({"overlap": True}, [0, 0, 1, 1, 2, 2]), (STREAMED, [None] * 6), (PUSHED, [0, 1, 1])],
    ids=str,
)
def test_in_other_sites_the_mean_is_over_the_old_sites(options, labels):
    states, owns, means = saved_in_sites(UNEQUAL, **options)
    assert np.abs(np.mean(owns, 0) - means[0]).max() > 1e-3  # which is the mean over ranks

    def program(world):
        rank = Rank(world, site=labels[world.rank], **options)
        assert "exact mean of 3 sites" in rank.gossip.resume(REACH["overlapping"](states, world))
        np.testing.assert_allclose(rank.x, means[0], rtol=0, atol=1e-14)

    simulate(program, len(labels))


def test_in_the_same_sites_each_keeps_its_model_and_its_drift_correction():
    states, owns, _ = saved_in_sites(UNEQUAL, overlap=True, delay=3, drift=0.1)

    def program(world):
        same = Rank(world, site=UNEQUAL[world.rank], overlap=True, delay=3, drift=0.1)
        assert "exactly" in same.gossip.resume(states)
        rank = Rank(world, site=UNEQUAL[world.rank], budget=0.5, drift=0.2)
        assert "the drift correction; nothing was reset" in rank.gossip.resume(states)
        np.testing.assert_allclose(rank.x, owns[world.rank], rtol=0, atol=1e-14)
        before, now = (
            torch.cat([part["_drift"]["c"] for part in state["algorithm"]])
            for state in (states[world.rank], rank.gossip.state_dict())
        )
        assert before.any() and torch.equal(before, now)

    simulate(program, 6)


def test_states_are_let_go_as_they_are_read():
    states, alive = saved(6), weakref.WeakSet()

    def read():
        for state in states:
            assert len(alive) <= 1
            alive.add(x := state["parameters"]["x"].clone())
            yield state | {"parameters": {"x": x}}

    simulate(lambda world: Rank(world).gossip.resume(read()), 1)


@pytest.mark.parametrize("options", [{}, PUSHED, {"site": "pairs"}], ids=str)
def test_any_states_of_the_newest_step_are_enough(options):
    def start(world):
        return Rank(world, **options | ({"site": world.rank // 2} if "site" in options else {}))

    def save(world):
        rank = start(world)
        return rank.train(2).gossip.state_dict(), rank.train(3).gossip.state_dict()

    old, new = zip(*simulate(save, 4), strict=True)

    def program(world):
        rank = start(world)
        said = rank.gossip.resume([old[0], old[1], new[0], new[3], old[3]] if world.rank == 2 else [])
        assert "no state of that step for ranks 1, 2" in said and "rank 1 saved at an earlier" in said
        assert rank.gossip.steps == 5
        np.testing.assert_allclose(rank.x, (new[0]["parameters"]["x"] + new[3]["parameters"]["x"]) / 2)

    simulate(program, 4)


def test_bad_states_are_refused_on_all_ranks_and_change_nothing(tmp_path):
    states = saved(3)
    refused = {
        "no rank has given": [],
        "different runs": [*states[:2], saved(3, budget=0.5)[2]],
        "another model's": simulate(lambda _: Gossip(dense.Vector(7)).state_dict(), 1),
        "saved with algorithm Leader": saved(1, algorithm="leader"),
        "not a state": ["rank-0.pt"],
        "FileNotFoundError": map(torch.load, [tmp_path / "absent.pt"]),
    }

    def program(world):
        rank = Rank(world)
        for message, given in refused.items():
            with pytest.raises(InputError, match=message):
                rank.gossip.resume(given if world.rank == 1 else [])
        assert rank.gossip.steps == 0
        np.testing.assert_array_equal(rank.x, dense.start(1, LENGTH)[0])

    simulate(program, 3)


@pytest.mark.parametrize("name", release_1.GOSSIPS)
def test_the_first_releases_states_are_taken(name):
    stored = torch.load(release_1.FOLDER / "gossip.pt", weights_only=True)[name]
    states, options = [each["half"] for each in stored], release_1.GOSSIPS[name]

    def same(world):
        with Gossip(model := release_1.network(), **options()) as gossip:
            assert "exactly" in gossip.resume(states)
            release_1.advance(model, gossip, world.rank, release_1.STEPS)
        torch.testing.assert_close(dict(model.state_dict()), stored[world.rank]["end"], rtol=1e-7, atol=1e-9)
        with Gossip(model := release_1.network(), **options()) as gossip:
            gossip.load_state_dict(states[world.rank])
            gossip.average()
        return model.state_dict()

    def fewer(world):
        Gossip(model := release_1.network(), **options()).resume(states)
        return model.state_dict()

    torch.testing.assert_close(simulate(fewer, 2), simulate(same, release_1.RANKS)[:2], rtol=0, atol=1e-14)
