"""Gossip(survive=True) with ranks that really die."""

import json

import pytest

from launching import mpirun

pytestmark = pytest.mark.openmpi

SCRIPT = """
import json, os, signal, sys, torch, decentsgd
options, deaths = json.loads(sys.argv[1])
world = decentsgd.init(device="cpu")
model = torch.nn.Linear(600, 600).double()
gossip = decentsgd.Gossip(model, survive=True, **options)
seen = {"changes": []}
try:
    for step in range(200):
        if deaths.get(str(world.rank)) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 100:  # from here on the survivors must reach their own mean
            gossip.finish()
            model.bias.data.fill_(world.rank)
        before = gossip.alive
        gossip.step()
        if gossip.alive != before:
            seen["changes"].append([step, gossip.alive])
except decentsgd.Disconnected as error:
    seen["stopped"] = [step, str(error)]
    model.bias.data.fill_(world.rank)
    gossip.average()
gossip.close()
seen["bias"] = round(model.bias[0].item(), 9)
sys.stdout.write(json.dumps(seen) + "\\n")
"""


def survivors(ranks, options, deaths):
    job = mpirun(ranks, "-c", SCRIPT, json.dumps([options, deaths]), ulfm=True)
    reports = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    assert job.returncode == 0 and len(reports) == ranks - len(deaths), job.stderr
    assert all(report == reports[0] for report in reports)
    return reports[0]


@pytest.mark.parametrize("options", [{"average_every": 45}, {"graph": "ring", "overlap": True}], ids=str)
def test_survivors_switch_at_one_step_and_reach_their_mean(options):
    report = survivors(5, options, {0: 13, 1: 60})
    assert [alive for _, alive in report["changes"]] == [[1, 2, 3, 4], [2, 3, 4]]
    assert report["bias"] == 3


def test_a_graph_that_falls_apart_stops_all_survivors_with_a_usable_model():
    report = survivors(3, {"graph": "star"}, {0: 13})
    assert "without rank 0 the graph has fallen into 2 parts" in report["stopped"][1]
    assert report["bias"] == 1.5


JOINING = """
import json, os, sys, torch, decentsgd
world, model = decentsgd.init(device="cpu"), torch.nn.Linear(60, 60).double()
with decentsgd.Gossip(model, survive=True, overlap=True, timeout=60) as gossip:
    with gossip.join():
        for step in range([3, 50, 0, 25][world.rank]):
            if (world.rank, step) == (1, 10):
                os._exit(1)  # which the others hear of as of any death
            gossip.step()
    gossip.finish()
    model.bias.data.fill_(world.rank)
    gossip.average()
    sys.stdout.write(json.dumps([gossip.steps, gossip.alive, round(3 * model.bias[0].item(), 9)]) + "\\n")
"""


def test_join_ends_with_the_last_survivor():
    job = mpirun(4, "-c", JOINING, ulfm=True)
    reports = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("[")]
    assert reports == [[25, [0, 2, 3], 5]] * 3, job.stderr


def test_the_closing_fence_is_switched_off_only_under_fault_tolerance():
    """With that fence, a few in a hundred jobs that lost a rank hang in Finalize."""
    script = (
        "import ctypes; from mpi4py import MPI; from decentsgd.comm.attaching import attach; attach();"
        "print(ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), 'ompi_async_mpi_finalize').value)"
    )
    assert [mpirun(1, "-c", script, ulfm=ulfm).stdout.strip() for ulfm in (True, False)] == ["True", "False"]


TRAFFIC = """
import os, signal, sys, torch, decentsgd
from decentsgd.algorithms import DiLoCo
world, runs = decentsgd.init(device="cpu"), []
for algorithm in (None, "mix", DiLoCo(momentum=0.5, bits=4), "local-sgd"):
    model = torch.nn.Linear(100, 100, bias=False)
    gossip = decentsgd.Gossip(model, algorithm=algorithm, traffic=0.03, overlap=True, survive=True)
    runs.append((model, torch.optim.SGD(model.parameters(), lr=0.03), gossip))
for step in range(600):
    if (world.rank, step) == (0, 150):
        os.kill(os.getpid(), signal.SIGKILL)
    for model, optimizer, gossip in runs:
        model.weight.grad, before = model.weight.detach() - world.rank, gossip.bytes_sent
        optimizer.step()
        gossip.step()
        assert gossip.bytes_sent >= before
for model, _, gossip in runs:
    gossip.average()
    gossip.close()
    sys.stdout.write(f"{model.weight.mean().item()}\\n")
"""


def test_each_method_tells_of_a_death_and_goes_on_to_the_survivors_optimum():
    """Without new centring, the dead rank's drift correction would hold the others at 1.5."""
    job = mpirun(4, "-c", TRAFFIC, ulfm=True)
    assert list(map(float, job.stdout.split())) == pytest.approx([2] * 12, abs=0.02), job.stderr
    assert job.stderr.count("rank 0 died; training goes on from step") == 4


def test_a_death_during_start_up_is_told_in_one_line():
    script = (
        "import os, time; from decentsgd.comm.attaching import attach; group = attach();"
        "group.rank == 1 and (time.sleep(0.5), os.kill(os.getpid(), 9)); group.duplicate(60, survive=True)"
    )
    job = mpirun(3, "-c", script, ulfm=True)
    assert job.returncode and "rank 1 died during start-up" in job.stderr and "Traceback" not in job.stderr
