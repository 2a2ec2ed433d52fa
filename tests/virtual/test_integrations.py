"""What the integrations share, without any framework. tests/jobs/test_frameworks.py has the rest."""

import importlib
import sys

import pytest
from torch import nn

import decentsgd
from decentsgd.comm.channel import Channel
from decentsgd.integrations._shared import disks, own_state
from decentsgd.integrations._shared.rank_files import RankFiles, on_every_rank
from decentsgd.integrations._shared.replica import Replica
from decentsgd.integrations._shared.requests import LAG_STEPS, Requests


@pytest.mark.virtual(3)
def test_requests_are_granted_on_all_ranks_in_the_same_step(comm):
    by_all, by_one = {2: 1, 43: 1}, {5: 2, 40: 4, 50: 8}
    requests, granted = Requests(comm), {}
    for step in range(60):
        asked = by_all.get(step, 0) | (by_one.get(step, 0) if comm.rank == 1 else 0)
        if now := requests.settle(asked, meeting=step in (52, 59)):
            granted[step] = now
    assert granted == {2: 1, 5 + LAG_STEPS: 2, 43: 1 | 4, 52: 8}
    assert requests.bytes_sent == 60 * 2


@pytest.mark.virtual(3)
def test_files_of_another_save_are_passed_over_and_a_later_format_is_refused(comm, tmp_path):
    def started(value):
        replica = Replica(model := nn.Linear(2, 2), list, {})
        nn.init.constant_(model.bias, value)
        return replica

    files = RankFiles(tmp_path / "a [b]", "last.ckpt.")
    (replica := started(comm.rank)).step()
    own_state.save(replica, files, "earlier")
    own_state.resume(resumed := started(7), files, lambda own: own["mark"] == "later")
    assert (resumed.gossip.steps, resumed.model.bias[0]) == (0, 7)
    own_state.resume(resumed, files, lambda own: own["mark"] == "earlier")
    assert (resumed.gossip.steps, resumed.model.bias[0]) == (1, replica.model.bias[0])
    files.write(comm.rank, 3, {"format_version": 2})
    with pytest.raises(decentsgd.InputError, match="upgrade decentsgd"):
        own_state.resume(resumed, files, lambda own: True)


@pytest.mark.virtual(3)
def test_the_lowest_rank_of_each_disk_writes_and_a_disk_without_the_files_gets_a_copy(comm, tmp_path):
    channel, folder = Channel(comm), tmp_path / "abb"[comm.rank]
    with disks.Staging(folder, "a").saving(channel) as writes:
        assert writes == (comm.rank < 2)
        if comm.rank == 1:
            (folder / ".a.saving/deep").mkdir()
            (folder / ".a.saving/deep/weights").write_bytes(bytes(range(256)) * 2**16 + b"a second piece")
            (folder / ".a.saving/empty").touch()
    with on_every_rank(channel, folder, is_whole=comm.rank > 0) as here:
        assert (here == folder) == (comm.rank > 0)
        assert sorted(disks.files_in(here)) == ["deep/weights", "empty"]
        assert (here / "deep/weights").read_bytes() == bytes(range(256)) * 2**16 + b"a second piece"
    with pytest.raises(decentsgd.InputError, match="no rank has a complete checkpoint"):
        on_every_rank(channel, folder, is_whole=False).__enter__()


@pytest.mark.parametrize(("left", "kept"), [(".a.saving", "old"), (".a.saved", "new")])
def test_a_save_that_was_killed_counts_wholly_or_not_at_all(tmp_path, left, kept):
    (tmp_path / left).mkdir()
    (tmp_path / left / "second").write_text("new")
    (tmp_path / "first").write_text(kept)
    (tmp_path / "second").write_text("old")
    disks.Staging(tmp_path, "a").finish()
    assert [(tmp_path / name).read_text() for name in ("first", "second")] == [kept, kept]


@pytest.mark.parametrize("extra", ["transformers", "lightning", "accelerate"])
def test_a_missing_framework_is_named_with_its_extra(extra, monkeypatch):
    for name in ("accelerate", "lightning.pytorch"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"decentsgd.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'decentsgd\[{extra}\]'"):
        importlib.import_module(f"decentsgd.integrations.{extra}")
