"""One rank's failure ends a user's whole job, and a wrong launch is refused."""

import os
import re
import subprocess
import sys

import pytest
import torch

from decentsgd import cores
from launching import mpirun

# Without torch, so that these start quickly. The other rank is stuck in a call of the user's own.
BARRIER = """
import os, sys
from decentsgd.comm.attaching import attach
comm = attach().comm
if comm.rank == 1:
    {failure}
comm.Barrier()
"""

GOSSIP = """
import sys, torch, decentsgd
world = decentsgd.init(device="cpu")
gossip = decentsgd.Gossip(torch.nn.Linear(3, 3), {options})
for step in range(100):
    if (world.rank, step) == (1, 5):
        {failure}
    gossip.step()
"""


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("1 / 0", "rank 1 failed with ZeroDivisionError"),
        ("sys.exit(3)", "rank 1 exited with code 3"),
        ("exit('no data')", "rank 1 exited with code 1"),
        ("os._exit(0)", "rank 1 called os._exit(0) while other ranks were still running"),
    ],
)
def test_a_failure_on_one_rank_ends_the_job(failure, message):
    job = mpirun(2, "-c", BARRIER.format(failure=failure))
    assert job.returncode != 0 and message in job.stderr


def test_a_killed_job_leaves_none_of_mpichs_shared_memory():
    script = (
        "import os; from decentsgd.comm.attaching import attach; comm = attach().comm;"
        "print(*(line for line in open('/proc/self/maps') if 'mpich_shm' in line), flush=True);"
        "comm.Barrier(); os.kill(os.getpid(), 9)"
    )
    mapped = set(re.findall(r"/dev/shm/mpich_shm_[0-9a-f]{1,8}_0", mpirun(2, "-c", script).stdout))
    if not mapped:
        pytest.skip("only MPICH 5 keeps such a file")
    assert not [path for path in mapped if os.path.exists(path)]


def test_a_caught_exit_and_a_clean_one_end_nothing():
    caught = "import contextlib\n    with contextlib.suppress(SystemExit): sys.exit(3)"
    last = "if comm.rank: sys.exit(0)\nimport time; time.sleep(4); print('saved')"
    job = mpirun(2, "-c", BARRIER.format(failure=caught) + last)
    assert (job.returncode, job.stdout) == (0, "saved\n")


def test_all_ranks_may_leave_by_os_exit():
    assert mpirun(2, "-c", BARRIER.format(failure="pass") + "os._exit(0)").returncode == 0


def test_a_peer_that_leaves_during_an_overlapped_exchange_is_named():
    job = mpirun(2, "-c", GOSSIP.format(options="overlap=True", failure="raise SystemExit(4)"))
    assert job.returncode != 0 and "rank 1 exited while rank 0 was waiting for it in step 5" in job.stderr


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("sys.exit()", "rank 1 exited while rank 0 was waiting for it at start-up"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 0 waited 4 s for rank 1 at start-up"),
    ],
)
def test_a_peer_that_leaves_or_stops_before_the_first_exchange_is_named(failure, message):
    script = f"""
import os, signal, sys
from decentsgd.comm.attaching import attach
group = attach()
if group.rank == 1:
    {failure}
group.duplicate({4 if "STOP" in failure else 60})
"""
    job = mpirun(2, "-c", script)
    assert job.returncode != 0 and message in job.stderr


@pytest.mark.openmpi
@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(3)"])
def test_a_failure_ends_a_job_that_survives_deaths(failure):
    job = mpirun(3, "-c", GOSSIP.format(options="survive=True, overlap=True", failure=failure), ulfm=True)
    assert job.returncode != 0 and job.stderr.count("ending the job") == 1 and "rank 1" in job.stderr


@pytest.mark.openmpi
def test_a_failure_ends_the_job_while_one_rank_alone_has_a_vote_open():
    script = """
import time
from decentsgd.comm.attaching import attach
comm = attach().comm
group = attach().duplicate(60, survive=True)
group.vote(False).result("")
if comm.rank == 2:
    group.vote(False)
if comm.rank == 1:
    time.sleep(0.5)
    1 / 0
group.waiter.until(lambda: False, 60, "")
"""
    job = mpirun(3, "-c", script, ulfm=True, timeout=60)
    assert job.returncode == 1 and "rank 1 failed with ZeroDivisionError" in job.stderr


@pytest.mark.parametrize(
    ("variable", "fix"), [("WORLD_SIZE", "mpirun -np 4"), ("SLURM_STEP_NUM_TASKS", "--mpi=pmix")]
)
def test_separate_one_rank_jobs_are_refused(variable, fix):
    job = python("import decentsgd; decentsgd.init()", **{variable: "4"})
    assert job.returncode != 0 and "4 separate one-rank jobs" in job.stderr and fix in job.stderr


def test_one_process_in_a_slurm_allocation_is_no_wrong_launch():
    assert python("from decentsgd.comm.attaching import attach; attach()", SLURM_NTASKS="4").returncode == 0


def test_a_missing_mpi_library_gets_advice():
    job = python("import decentsgd; decentsgd.init()", MPI4PY_LIBMPI="no-such-libmpi.so")
    assert "pip install mpich" in job.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("ranks", "before", "env", "threads"),
    [
        (2, "", {}, 1),
        (1, "", {"OMP_PROC_BIND": "close"}, 2),
        (1, "torch.set_num_threads(1)", {}, 1),
    ],
)
def test_ranks_share_the_cores_unless_the_user_chose(ranks, before, env, threads):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    script = f"""
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch, decentsgd
{before}
decentsgd.init()
sys.stdout.write(f"{{torch.get_num_threads()}}\\n")
"""
    unset = {"OMP_NUM_THREADS": "", "MKL_NUM_THREADS": ""}
    assert mpirun(ranks, "-c", script, env=unset | env).stdout.split() == [str(threads)] * ranks


def test_a_traceback_is_shown_also_once_torch_has_a_process_group():
    script = """
import torch.distributed as dist, decentsgd, decentsgd.pipeline
world = decentsgd.init(device="cpu")
dist.init_process_group("decentsgd", store=dist.HashStore(), rank=world.rank, world_size=2)
assert world.rank == 0, "the real " + "cause"
world.comm.barrier()
"""
    assert "the real cause" in mpirun(2, "-c", script).stderr


def test_threads_that_the_environment_names_are_left_alone(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    cores.share_cores(many := set(range(before + 1)), [many])
    assert torch.get_num_threads() == before


def test_a_rank_that_its_launcher_pinned_to_one_core_is_told():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    script = "import os, decentsgd; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); decentsgd.init()"
    assert "pinned each rank to one core" in mpirun(1, "-c", script).stderr
