"""Each rank's figures from `train`: on the boards, in the trace and in report's picture."""

import json
import sys
import threading
import time
import types

import pytest

import toys
from decentsgd.plotting import pyplot
from decentsgd.reporting import times
from decentsgd.reporting.runs import read_run


def train(out, *flags, **more):
    return toys.train(None, out, "--virtual", "2", *flags, **more)


def test_tensorboard_has_each_ranks_stats_once_also_after_a_resume(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, "--tensorboard", "--log-every", "10", "--epochs", "1")
    train(tmp_path, "--tensorboard", "--log-every", "10", "--resume")
    board = accumulator.EventAccumulator(str(tmp_path / "tensorboard/ranks")).Reload()
    assert len(board.Tags()["scalars"]) == 2 * 6
    assert [(each.step, each.value) for each in board.Scalars("steps/rank_1")] == [
        (n, n) for n in (10, 15, 20, 30)
    ]
    sent = sum(board.Scalars(f"bytes_sent/rank_{rank}")[1].value for rank in (0, 1))
    assert sent == toys.metrics(tmp_path)[0]["bytes_sent"]


def test_weights_and_biases_gets_the_logs_and_a_resume_continues_its_run(tmp_path, monkeypatch):
    """wandb itself starts a process of its own and takes seconds, so this only records the calls."""
    starts, lines = [], []

    def init(id, dir, **more):
        starts.append(id)
        (dir / f"wandb/offline-run-2030010{len(starts)}_000000-{id or 'my-id'}").mkdir(parents=True)
        return types.SimpleNamespace(log=lines.append, define_metric=lambda *_, **__: None, finish=tuple)

    stand_in = types.SimpleNamespace(init=init, Settings=dict, __spec__=True)
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    train(tmp_path, "--wandb", "toys", "--epochs", "1")
    train(tmp_path, "--wandb", "toys", "--resume")
    assert starts == [None, "my-id"]
    assert [line for line in lines if "epoch" in line] == toys.metrics(tmp_path)
    assert [(line["step"], line["steps/rank_1"]) for line in lines if "epoch" not in line] == [
        (15, 15),
        (30, 30),
    ]


def test_the_trace_and_the_picture_show_where_the_time_went(tmp_path):
    def slow(number, x):
        time.sleep(0.3 * (number == 1 and threading.current_thread().name == "rank 1"))
        return x

    with toys.watching(slow):
        train(tmp_path, "--trace")
    before = (tmp_path / "trace.json").read_text()
    names = {event["name"] for event in json.loads(before)["traceEvents"] if event["ph"] == "X"}
    assert names >= {"compute", "encoding", "transfer", "waiting", "evaluation", "saving"}

    figure = times.draw([read_run(tmp_path)])
    bars = {each.get_label(): list(each.datavalues) for each in figure.axes[0].containers}
    pyplot().close(figure)
    lines = [json.loads(line) for line in (tmp_path / "ranks.jsonl").read_text().splitlines()]
    assert bars == {part: pytest.approx([line[f"{part}_s"] for line in lines]) for part in bars}
    first, second = map(sum, zip(*bars.values(), strict=True))
    assert len(bars) == 3 and bars["compute"][1] > 0.3 and first == pytest.approx(second)

    train(tmp_path, "--trace", "--resume")  # it has finished
    assert (tmp_path / "trace.json").read_text() == before


@pytest.mark.parametrize("flags", ["--algorithm ps", "--async"])
def test_a_trace_is_refused_where_nothing_would_write_it(tmp_path, capsys, flags):
    train(tmp_path, "--trace", *flags.split(), expect=2)
    assert "--trace has no effect" in capsys.readouterr().err
