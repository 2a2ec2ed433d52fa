"""Stored state is trusted as far as it deserves: no further, and no less."""

import dataclasses
import json
import shutil
from collections.abc import Callable

import pytest

import release_1
import toys
from decentsgd import Gossip, InputError, storage
from decentsgd.algorithms import Leader, Mix
from decentsgd.errors import Damaged
from decentsgd.graph_manager import Round, Schedule
from dense import Vector

pair = pytest.mark.virtual(2)


def test_any_changed_byte_of_a_sealed_file_is_noticed(tmp_path):
    kind, path = storage.Format("thing", [dict]), tmp_path / "thing.json"
    storage.write_sealed(path, kind, {"epoch": 12, "loss": 1e-05})
    whole = path.read_bytes()
    assert storage.read_sealed(path, kind, since=2)["epoch"] == 12
    for place in range(len(whole)):
        for byte in set(b'0139 E"\n\xff') - {whole[place]}:
            path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            with pytest.raises(Damaged):
                storage.read_sealed(path, kind, since=2)


def test_versions_are_migrated_in_turn_and_a_later_one_is_refused():
    kind = storage.Format("thing", [lambda c: c | {"b": c["a"] + 1}, lambda c: c | {"c": c["b"] * 2}])
    assert kind.upgrade({"format_version": 1, "a": 1}, "it")["c"] == 4
    assert kind.upgrade({"format_version": 2, "b": 5}, "it")["c"] == 10
    with pytest.raises(InputError, match="upgrade decentsgd"):
        kind.upgrade({"format_version": 4}, "it")


@pytest.mark.parametrize("released", [False, True])
def test_a_changed_digit_in_a_manifest_never_skips_an_epoch(tmp_path, capsys, released):
    out, flags = tmp_path / "run", ["--virtual", "4", "--resume"]
    if released:
        shutil.copytree(release_1.FOLDER / "plain/stopped", out)
    else:
        release_1.train("plain", out, *flags, "--epochs", "2")
    path = toys.checkpoints(out)[-1] / "checkpoint.json"
    epoch = json.loads(path.read_text())["epoch"]
    path.write_text(path.read_text().replace(f'"epoch": {epoch}', f'"epoch": {epoch + 1}', 1))
    code = release_1.train("plain", out, *flags)
    # Today's rank files hold a copy of the manifest, which stands in for it.
    assert ("checkpoint.json is missing or damaged" in capsys.readouterr().err) == released
    assert (code, len(toys.metrics(out))) == ((2, 1) if released else (0, 3))


@pytest.mark.parametrize("name", ["model.pt", "config.json", "metrics.jsonl"])
def test_resuming_a_finished_run_mends_a_truncated_file(tmp_path, name):
    path = toys.train(None, tmp_path, "--virtual", "2", "--resume") / name
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    toys.train(None, tmp_path, "--virtual", "2", "--resume")
    assert path.read_bytes() == whole


def test_a_manifest_may_have_fields_that_are_unknown_here(tmp_path):
    shutil.copytree(release_1.FOLDER / "plain/stopped", out := tmp_path / "run")
    path = toys.checkpoints(out)[-1] / "checkpoint.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"new": 1, "tuning": manifest["tuning"] | {"new": 1}}))
    assert release_1.train("plain", out, "--virtual", "4", "--resume") == 0


@dataclasses.dataclass
class Scaled(Mix):
    factor: Callable = abs
    strength: float = 1.0


@pair
def test_equal_rules_take_each_others_state(comm):
    def state_of(rule):
        return Gossip(Vector(), algorithm=rule).state_dict()

    Gossip(Vector(), algorithm=Leader(c1=0.3, c2=0, p1=0, p2=0)).load_state_dict(state_of(Leader()))
    gossip = Gossip(Vector(), algorithm=Scaled(lambda t: t))
    state = state_of(Scaled(lambda t: t))
    gossip.load_state_dict(state)
    state["options"]["algorithm"] = state["options"]["algorithm"].replace(
        ", strength=1", ""
    )  # from before that field
    gossip.load_state_dict(state)
    for other in (Scaled(lambda t: t, strength=1.05), Scaled(max), Leader()):
        with pytest.raises(InputError, match="saved with algorithm"):
            Gossip(Vector(), algorithm=other).load_state_dict(state)


class Every(Schedule):
    def __init__(self, period):
        self.period = period

    def rounds_at(self, t):
        return [Round.from_matchings([[(0, 1)]], 0.5)] * ((t + 1) % self.period == 0)


@pair
def test_schedules_that_differ_only_after_many_steps_are_told_apart(comm):
    state = Gossip(Vector(), schedule=Every(50)).state_dict()
    Gossip(Vector(), schedule=Every(50)).load_state_dict(state)
    with pytest.raises(InputError, match="another schedule"):
        Gossip(Vector(), schedule=Every(500)).load_state_dict(state)
    with pytest.raises(InputError, match="differ in their schedule"):
        Gossip(Vector(), schedule=Every([50, 500][comm.rank]))
