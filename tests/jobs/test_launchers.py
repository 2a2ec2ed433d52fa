"""One job under mpirun, under torchrun and in one process. Only mpirun may find an MPI library."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

import toys
from conformance import CHECKS, RANKS
from launching import ROOT, mpirun

ENV = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests")}
NO_MPI = os.environ | ENV | {"MPI4PY_LIBMPI": "no-such-libmpi.so", "GLOO_SOCKET_IFNAME": "lo"}


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=NO_MPI, capture_output=True, text=True, timeout=300)


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    return python("-m", "torch.distributed.run", *where, "--nproc-per-node", ranks, *arguments)


@pytest.mark.any_mpi
def test_ranks_under_torchrun_conform():
    job = torchrun(RANKS, ROOT / "tests/conformance.py")
    assert job.stdout.splitlines() == [f"passed {name}, comm None" for name in CHECKS], job.stderr


@pytest.mark.any_mpi
def test_each_launcher_resumes_the_others_checkpoints_to_the_same_bits(tmp_path):
    """A launch trains afresh, and then resumes what the launches before it have left."""
    (tmp_path / "job.py").write_text(
        "import sys, toys, decentsgd.training\n"
        "flags = '--graph ring --schedule matcha --budget 0.5 --overlap --checkpoint-every 13'.split()\n"
        "for out in sys.argv[2:]:\n"
        "    argv = [*toys.FLAGS, *flags, *sys.argv[1].split(), '--resume', '--out', out]\n"
        "    assert decentsgd.training.run(argv) == 0\n"
    )
    launchers = {
        "virtual": lambda *outs: python(tmp_path / "job.py", "--virtual 3", *outs),
        "mpirun": lambda *outs: mpirun(3, tmp_path / "job.py", "--device cpu", *outs, env=ENV),
        "torchrun": lambda *outs: torchrun(3, tmp_path / "job.py", "--device cpu", *outs),
    }
    written, outs = [], []
    for name in launchers:
        copies = [shutil.copytree(run, tmp_path / f"{run.name}-{name}") for run in written]
        for copy in copies:
            shutil.rmtree(toys.checkpoints(copy)[-1])
            (copy / "model.pt").unlink()
        job = launchers[name](tmp_path / name, *copies)
        assert job.returncode == 0 and job.stdout.count("resuming after step 13") == len(copies), job.stderr
        written.append(tmp_path / name)
        outs += [tmp_path / name, *copies]
    assert len({(out / "model.pt").read_bytes() for out in outs}) == 1
    assert all(toys.untimed(out) == toys.untimed(outs[0]) for out in outs)


OWN_GROUP = """
import sys, time, pytest, torch, torch.distributed as dist, torch.multiprocessing as mp
import decentsgd

def main(rank):
    dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=3)
    world, ends = decentsgd.init(), dist.new_group([0, 2])
    assert (world.rank, world.size, world.local_rank, world.comm) == (rank, 3, rank, None)
    model = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(decentsgd.InputError, match="survive needs MPI"):
        decentsgd.Gossip(model, survive=True)
    with pytest.raises(decentsgd.InputError, match="mpi backend cannot run on torch.distributed"):
        decentsgd.pipeline.Link(backend="mpi")
    if rank != 1:
        with decentsgd.Gossip(model, group=ends) as gossip:
            model.weight.data.fill_(rank)
            gossip.step()
        assert model.weight.item() == 1
    gossip = decentsgd.Gossip(model, "complete", "fixed")
    dist.destroy_process_group()
    gossip.average()
    if rank == 0:
        with pytest.raises(decentsgd.PeerTimeout, match="rank . exited while rank 0 was waiting"):
            gossip.step()
        print("done")

if __name__ == "__main__":
    mp.start_processes(main, nprocs=3, start_method="fork")
"""


@pytest.mark.any_mpi
def test_a_process_group_of_the_users_own_serves(tmp_path):
    job = python("-c", OWN_GROUP, tmp_path / "store")
    assert (job.returncode, job.stdout) == (0, "done\n"), job.stderr


def test_virtual_ranks_are_refused_under_a_launcher():
    job = mpirun(2, "-m", "decentsgd.train", "--virtual", "4")
    assert job.returncode == 2 and job.stderr.count("error: --virtual runs all ranks in one process") == 1


def test_the_bare_package_lists_its_commands():
    assert "python -m decentsgd.train" in python("-m", "decentsgd").stdout
