"""The advice for the mean, beside the modelled time of runs that follow it."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import pytest

from decentsgd import profile, training
from decentsgd.profiling import command
from decentsgd.profiling.advice import mean_options
from decentsgd.profiling.measurements import Gradient
from decentsgd.profiling.meetings import advise_mean, step_seconds
from decentsgd.profiling.plan_file import read_plan

FIXTURE = Path(__file__).parents[1] / "fixtures" / "profile-v1.json"
PLAN = read_plan(FIXTURE)
MLP = [(500, 784), (500,), (500, 500), (500,), (10, 500), (10,)]
LARGE = [(1024, 1024)] * 11


def profiled(shapes, step_ms, copy_ms=0):
    named = {str(index): shape for index, shape in enumerate(shapes)}
    times = {"step_s": step_ms / 1e3, "optimizer_s": 0, "copy_s": copy_ms / 1e3}
    gradients = tuple(Gradient(name, "float32", 0, 0) for name in named)
    return replace(PLAN.model, parameter_shapes=named, gradients=gradients, **times)


def advice(shapes, mbit, latency_ms, step_ms, copy_ms=0):
    return advise_mean(profiled(shapes, step_ms, copy_ms), 8, latency_ms / 1e3, 8e-6 / mbit)


@pytest.mark.parametrize("delay", [0, 4])
def test_the_predicted_step_is_that_of_a_run(delay, tmp_path):
    flags = "--virtual 2 --model mlp --batch-size 1 --steps 40 --traffic 0.015"
    flags += " --link-mbit 50 --latency-ms 50 --compute-ms 10" + f" --overlap --delay {delay}" * bool(delay)
    assert training.run([*flags.split(), "--out", str(tmp_path)]) == 0
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    predicted = step_seconds(profiled(MLP, 10), 2, 0.05, 8e-6 / 50, 0.015, delay)
    assert predicted == pytest.approx(last["modelled_s"] / 40, rel=0.25)


def test_short_steps_on_distant_links_wait_rather_than_land_late():
    assert advice(MLP, 100, 50, 4).options.keys() == {"traffic"}


def test_long_steps_hide_the_meetings():
    near, far = (advice(LARGE, 100, latency_ms, 200) for latency_ms in (0, 150))
    assert near.options == {"traffic": 0.025, "overlap": True}
    assert far.options["delay"] > 1 and far.step_s < 0.25


def test_a_slower_link_or_dearer_coding_gets_fewer_meetings():
    assert [advice(LARGE, mbit, 0, 200).traffic for mbit in (0.1, 100, 10**5)] == [0.001, 0.025, 0.067]
    assert advice(LARGE, 10**5, 0, 200, copy_ms=20).traffic < 0.02


def test_the_mean_pays_for_the_worst_link_unless_gossip_can_go_around_it():
    graph, model = nx.complete_graph(8), profiled(MLP, 20)
    nx.set_edge_attributes(graph, {e: {"bandwidth_mbit": 100, "latency_ms": 1} for e in graph.edges})
    assert mean_options(graph, model, 8e-6 / 10) == advice(MLP, 10, 1, 20).options
    graph.edges[2, 5]["latency_ms"] = 2000
    assert mean_options(graph, model, 0) is None
    nx.set_edge_attributes(graph, dict.fromkeys(graph.edges(5), 2000), "latency_ms")
    assert mean_options(graph, model, 0) == advice(MLP, 100, 2000, 20).options


@pytest.mark.parametrize(("asked", "algorithm"), [([], "mean"), (["--graph", "ring"], "mix")])
def test_train_takes_the_printed_command(asked, algorithm, tmp_path, capsys):
    PLAN.save(out := tmp_path / "profile.json")
    graph = nx.cycle_graph(3)
    nx.set_edge_attributes(graph, {e: {"bandwidth_mbit": 10, "latency_ms": 20} for e in graph.edges})
    options, world = profile.parse(["--out", str(out), *asked]), SimpleNamespace(size=3, comm=None)
    command._report_links(options, world, PLAN, graph, graph)
    flags = shlex.split(capsys.readouterr().out.partition("decentsgd.train ")[2])
    assert training.run([*flags, "--virtual", "3", "--steps", "1", "--out", tmp_path / "run"]) == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["options"]["algorithm"] == algorithm
