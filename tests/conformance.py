"""What every kind of group must do. The same checks run under MPI, under torchrun and on virtual ranks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import async_checks
import decentsgd
import dense
from decentsgd import Gossip, InputError, NonFinite
from decentsgd.algorithms import Choco, Leader
from decentsgd.comm.channel import Channel
from decentsgd.pipeline import Pipeline
from joining import check_join

RANKS = 4
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def objects_are_copied_to_all(group):
    group.barrier()
    mine = {"rank": group.rank, "long": "x" * 70_000 * group.rank}
    heard = group.allgather(mine)
    assert [each["rank"] for each in heard] == list(range(RANKS)) and heard[group.rank] == mine
    assert heard[group.rank] is not mine
    assert group.bcast(group.rank) == 0 and group.bcast([group.rank], root=2) == [2]
    with pytest.raises(InputError, match="root is 9"):
        group.bcast(None, root=9)


@check
def any_tensor_arrives_in_order_and_by_tag(group):
    channel, before, after = Channel(group), (group.rank - 1) % RANKS, (group.rank + 1) % RANKS

    def tensors(rank):
        kinds = (torch.bfloat16, torch.bool, torch.complex64)
        return [(torch.arange(35).view(5, 7) % (2 + rank)).to(kind).t() for kind in kinds] + [torch.empty(0)]

    inboxes, tagged = [torch.zeros_like(each) for each in tensors(0)], torch.zeros(300_000)
    first = channel.start(sends=[(torch.full([300_000], float(group.rank)), after)], tag=7)
    batch = channel.start(
        [(each, after) for each in tensors(group.rank)], [(each, before) for each in inboxes]
    )
    channel.wait([*batch, channel.irecv(tagged, before, 7), *first], "in the test")
    assert all(map(torch.equal, inboxes, tensors(before))) and (tagged == before).all()


@check
def the_mean_has_the_same_bits_and_bytes(group):
    channel, values = Channel(group), torch.randn(RANKS, 45, generator=torch.Generator().manual_seed(0))
    channel.mean_(mean := values[group.rank].clone(), "")
    assert torch.equal(mean, values.double().sum(0).div(RANKS).float())
    assert group.allgather(channel.bytes_sent) == [4 * 69, 4 * 67, 4 * 67, 4 * 67]


@check
def votes_are_read_later(group):
    channel = Channel(group)
    for flag in (False, True):
        vote = channel.vote(flag and group.rank == 2)
        channel.barrier("")
        assert vote.result("") is flag


@check
def sub_groups_are_ordered_and_apart(group):
    odd = group.split(1 if group.rank % 2 else None, -group.rank)
    assert (odd is None) == (group.rank % 2 == 0)
    assert odd is None or odd.allgather(group.rank) == [3, 1]
    row, column = divmod(group.rank, 2)
    assert group.split(row, column).allgather(group.rank) == [2 * row, 2 * row + 1]
    assert group.split(column, row).allgather(group.rank) == [column, column + 2]


@check
def one_ranks_bad_input_is_raised_on_all(group):
    with pytest.raises(InputError, match=r"seed: rank 0 has 0, but rank 3 has 1"):
        Gossip(dense.Vector(), seed=int(group.rank == 3), group=group)
    with pytest.raises(InputError, match=r"on rank 1: .*no-such-graph"):
        Gossip(dense.Vector(), "no-such-graph" if group.rank == 1 else "ring", group=group)


@check
def gossip_follows_the_dense_recurrence(group):
    cases = [
        ({}, dense.mix),
        ({"graph": "star", "schedule": "matcha", "budget": 0.6, "average_every": 5}, dense.mix),
        ({"graph": "ring", "wire": "bf16"}, lambda *a: dense.mix(*a, dense.rounding_to("bf16"))),
        ({"graph": "star", "schedule": "fixed", "algorithm": Leader()}, dense.leader()),
    ]
    for overlap in (False, True):
        choco = {"graph": "ring", "schedule": "matcha", "budget": 0.6, "algorithm": Choco()}
        for options, rule in [*cases, (choco, dense.choco(dense.top_tenth))]:
            with Gossip(
                model := dense.Vector(), overlap=overlap, piece_bytes=256, group=group, **options
            ) as gossip:
                dense.train(gossip, model, group, range(12), loss=True)
            X = dense.recurrence(gossip.schedule, RANKS, 12, rule, overlap, options.get("average_every"))
            dense.assert_row(model, X, group)


@check
def a_model_that_is_not_finite_is_named_and_left_out(group):
    for options in ({}, {"wire": "fp16"}, {"wire": "diff4"}, {"overlap": True}, {"algorithm": "choco"}):
        model = dense.Vector(70_000, torch.float32)
        gossip = Gossip(model, group=group, **options)
        if group.rank == 1:
            model.x.data[-1] = torch.inf
        try:
            gossip.step()
            gossip.finish()
            named = None
        except NonFinite as error:
            named = error.ranks
        assert group.allgather(named) == [(1,), (1,), None, None], options
        assert model.x.isfinite().all() == (group.rank != 1)
        with pytest.raises(NonFinite, match="rank 1 had NaN or infinity"):
            gossip.average()
        assert model.x.isfinite().all() == (group.rank != 1)
        gossip.close()


@check
def ranks_leave_join_at_different_steps(group):
    check_join(group, (70, 0, 2, 69), overlap=True)
    check_join(group, (3, 5, 0, 1), leader=True)


@check
def sites_of_different_sizes_hold_one_model_each(group):
    for overlap in (False, True):
        model = dense.Vector(20_000)
        with Gossip(model, site="abbb"[group.rank], overlap=overlap, group=group) as gossip:
            model.x.data += group.rank
            gossip.step()
        np.testing.assert_allclose(model.x.detach(), dense.start(1, 20_000)[0] + 1, atol=1e-12)


@check
def asynchronous_ranks_pair_up_and_leave(group):
    if not group.in_one_process:
        async_checks.check_idle_ranks_keep_up(group)
        async_checks.check_endings(group, 6)
        async_checks.check_a_rank_may_leave_without_closing(group)


@check
def pipelines_gossip_stage_by_stage(group):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1)).double()
    whole[2].weight = whole[0].weight
    x, y = torch.randn(2, 6, 3).double(), torch.randn(2, 6, 1).double()
    with Pipeline(copy.deepcopy(whole), stages=2, microbatches=3, balance=[2, 2], comm=group) as pipe:
        with Gossip(pipe.module, comm=pipe.replicas) as gossip:
            pipe.train_step(x[pipe.replica_index], y[pipe.replica_index], mse_loss)
            torch.optim.SGD(pipe.module.parameters(), lr=0.1).step()
            gossip.step()
        state = pipe.full_state_dict()
    mse_loss(whole(x), y).backward()
    torch.optim.SGD(whole.parameters(), lr=0.1).step()
    for name, value in (state or {}).items():
        np.testing.assert_allclose(value, whole.state_dict()[name], atol=1e-12)
    assert (state is None) == bool(group.rank % 2)


if __name__ == "__main__":
    world = decentsgd.init(device="cpu")
    for name, function in CHECKS.items():
        function(world.group)
        if world.rank == 0:
            print(f"passed {name}, comm {world.comm}", flush=True)
