"""What the integrations share, without any framework. tests/jobs/test_frameworks.py has the rest."""

import importlib
import sys

import pytest
import torch
from torch import nn

import decentsgd
from decentsgd.integrations._shared.rank_files import RankFiles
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


@pytest.mark.virtual(3)
def test_the_logged_disagreement_is_near_the_exact_one_for_a_few_kilobytes(comm):
    """The ranks differ much in a few rows, as embeddings do, and alike all over a large matrix."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(300, 64), nn.Linear(1024, 1100))
    replica = Replica(model, [], {})
    with torch.no_grad():
        model[0].weight[comm.rank] += 0.01
        model[1].weight += 1e-4 * comm.rank
    assert replica.metrics()["disagreement"] == pytest.approx(replica.gossip.disagreement(), rel=0.1)
    assert replica.channel.bytes_sent < 25_000


@pytest.mark.virtual(2)
def test_files_left_from_an_overwritten_checkpoint_or_of_a_later_format_are_refused(comm, tmp_path):
    replica, files = Replica(nn.Linear(2, 2), [], {}), RankFiles(tmp_path / "a [b]", "last.ckpt.")
    replica.save(files, "earlier")
    with pytest.raises(decentsgd.InputError, match="is left from another checkpoint"):
        replica.resume(files, "later")
    files.write(comm.rank, 2, {"format_version": 2})
    with pytest.raises(decentsgd.InputError, match="upgrade decentsgd"):
        replica.resume(files, "earlier")


@pytest.mark.parametrize("extra", ["transformers", "lightning", "accelerate"])
def test_a_missing_framework_is_named_with_its_extra(extra, monkeypatch):
    for name in ("accelerate", "lightning.pytorch"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"decentsgd.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'decentsgd\[{extra}\]'"):
        importlib.import_module(f"decentsgd.integrations.{extra}")
