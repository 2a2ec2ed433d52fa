"""What AsyncGossip must do under any launcher. No check rests on how long anything takes."""

import runpy
import time

import numpy as np
import pytest

from decentsgd import AsyncGossip, PeerTimeout
from dense import Vector, start
from launching import ROOT


def eventually(condition, meanwhile=tuple):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.002)


def models(group, model):
    return np.array(group.allgather(model.x.detach().cpu().double().numpy()))


def check_endings(group, starts):
    runpy.run_path(str(ROOT / "scripts/async_endings.py"))["run"](group, starts)


def check_idle_ranks_keep_up(group):
    """Only rank 0 goes on stepping. The others stand in a barrier while their threads serve it."""
    model = Vector()
    with AsyncGossip(model, group=group, timeout=60) as gossip:
        if group.rank:
            gossip.step()
        group.barrier()
        if group.rank == 0:
            model.x.data += group.size
            eventually(lambda: gossip.bytes_sent >= 15 * group.size * model.x.nbytes, gossip.step)
        group.barrier()
        assert group.rank == 0 or np.array_equal(model.x.detach(), start(1)[0])
    np.testing.assert_allclose(models(group, model), start(group.size) + 1, atol=1e-3)
    np.testing.assert_allclose(models(group, model).mean(0), start(1)[0] + 1, atol=1e-13)


def check_a_rank_may_leave_without_closing(group):
    model = Vector()
    gossip = AsyncGossip(model, group=group, timeout=60)
    if group.rank == 1:
        del gossip
    else:
        with pytest.warns(UserWarning, match="left without close") as heard:
            eventually(lambda: len(heard), gossip.step)
        sent = gossip.bytes_sent
        eventually(lambda: gossip.bytes_sent > sent + model.x.nbytes, gossip.step)
    group.barrier()
    if group.rank == 0:
        with pytest.raises(PeerTimeout, match=r"rank 1 left while rank 0 was waiting in finish\(\)"):
            gossip.finish()
    group.barrier()
