"""Processes at a meeting point that are really killed, frozen and told to leave."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from launching import ROOT
from meeting import until

pytestmark = pytest.mark.any_mpi

TIMEOUT_S = 6  # long enough for a loaded machine to send a heartbeat


def train(address, folder, name):
    """The loop of the manual. Its file has a line for each step."""
    import torch

    import decentsgd

    os.environ["DECENTSGD_SECRET"] = "the secret of this test"
    sys.stderr = open(folder / f"{name}.log", "w", buffering=1)  # noqa: SIM115
    torch.set_num_threads(1)
    world = decentsgd.init(meet=address, timeout=TIMEOUT_S, device="cpu")
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    gossip = decentsgd.Gossip(model, optimizer=optimizer, traffic=0.05, overlap=True)
    loader = torch.utils.data.DataLoader(
        torch.randn(999_999, 1), 4, num_workers=1, multiprocessing_context="fork"
    )
    with open(folder / name, "w", buffering=1) as record:
        try:
            for inputs in loader:
                assert (world.rank, world.size) == gossip.shard
                optimizer.zero_grad()
                model(inputs.expand(4, 64)).square().mean().backward()
                optimizer.step()
                gossip.step()
                print(gossip.steps, *gossip.alive, file=record)
                time.sleep(0.02)
        finally:
            torch.save(gossip.state_dict(), folder / f"{name}.pt")


def test_ranks_are_killed_frozen_and_told_to_leave_and_the_meeting_point_is_restarted(tmp_path):
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["decentsgd.gossip", "torch._dynamo"])
    command, where = [sys.executable, "-m", "decentsgd.meet"], {"cwd": ROOT, "text": True}
    where["env"] = os.environ | {"DECENTSGD_SECRET": "the secret of this test\n"}

    def start_point(address):
        started.append(point := subprocess.Popen([*command, address], stdout=subprocess.PIPE, **where))
        return point, point.stdout.readline().split()[-1]

    def start_rank(name):
        (tmp_path / name).touch()
        started.append(process := context.Process(target=train, args=(address, tmp_path, name)))
        process.start()
        return process

    def last_line(name):
        lines = (tmp_path / name).read_text().split("\n")[:-1]
        return list(map(int, lines[-1].split())) if lines else [0]

    def await_members(names, members):
        until(lambda: all(last_line(name)[1:] == members for name in names))

    point, address = start_point("127.0.0.1:0")
    try:
        a, b = start_rank("a"), start_rank("b")
        await_members("ab", [0, 1])
        c, d = start_rank("c"), start_rank("d")
        await_members("abcd", [0, 1, 2, 3])
        listing = subprocess.check_output([*command, address, "--list"], **where)
        assert [line.split()[:2] for line in listing.splitlines()[1:]] == [
            [rank, "training"] for rank in "0123"
        ]

        point.kill()
        point.wait()
        step = last_line("a")[0]
        until(lambda: last_line("a")[0] > step + 20)
        start_point(address)
        c.kill()
        d.terminate()
        await_members("ab", [0, 1])
        until(lambda: d.exitcode is not None)
        assert d.exitcode == 143 and (tmp_path / "d.pt").exists()

        os.kill(b.pid, signal.SIGSTOP)
        until(lambda: len(last_line("a")) == 2)
        os.kill(b.pid, signal.SIGCONT)
        await_members("ab", [*last_line("a")[1:2], 4])
        assert a.is_alive() and b.is_alive()
        log = (tmp_path / "a.log").read_text()
        assert all(cause in log for cause in (" died", " left", " fell silent", "rank 4 joined")), log
    finally:
        for process in started:
            process.kill()
