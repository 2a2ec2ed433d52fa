"""Convex tasks, sweeps, the modelled time and the evaluation of a saved model."""

import gzip
import json
import signal

import numpy as np
import pytest
import torch

import toys
from decentsgd import InputError, simulate, training
from decentsgd.training.saved_model import main as evaluate
from decentsgd.training.tasks.logistic import Logistic
from decentsgd.training.tasks.quadratic import Quadratic
from launching import ROOT


def run(out, flags, expect=0):
    assert training.run(["--out", out, *f"--virtual 4 --task quadratic {flags}".split()]) == expect
    return toys.metrics(out) if expect == 0 else None


def test_the_quadratic_is_what_its_options_say():
    task = Quadratic(6, seed=3, dimension=5, heterogeneity=7, noise=2, condition=16)
    a, b = task.a, task.b
    best = np.linalg.lstsq(a.reshape(-1, 5), b.ravel())[0]
    pulls = np.einsum("nji,nj->ni", a, a @ best - b)
    assert (np.linalg.norm(best), (pulls**2).sum(1).mean()) == pytest.approx((1, 7))
    assert np.linalg.svd(a)[1] == pytest.approx(np.tile(np.linspace(1, 0.25, 5), (6, 1)))
    noise = np.array([task.local(0, best, seed)[1] - 2 * pulls[0] for seed in range(500)])
    assert (noise**2).sum(1).mean() == pytest.approx(2, rel=0.1)
    near = best + 1e-8
    assert task.exact(near)[1] == pytest.approx(((a @ (near - best)) ** 2).sum(1).mean(), rel=1e-5, abs=0)


def test_gossip_on_quadratics_follows_the_dense_recurrence(tmp_path, capsys):
    lines = run(tmp_path, "--graph ring --schedule fixed --steps 110 --eval-every 10 --lr 0.02")
    task, x, expected = Quadratic(4, 0), np.zeros((4, 10)), []
    mixing = (np.eye(4) + np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)) / 3
    least = np.linalg.lstsq(task.a.reshape(-1, 10), task.b.ravel())[1][0] / 4
    for _ in range(110):
        x = mixing @ (x - 0.04 * np.einsum("nji,nj->ni", task.a, np.einsum("nij,nj->ni", task.a, x) - task.b))
        expected.append(((task.a @ x.mean(0) - task.b) ** 2).sum() / 4 - least)
    assert [line["suboptimality"] for line in lines] == pytest.approx(expected[9::10], rel=1e-6)
    capsys.readouterr()
    assert evaluate([str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["suboptimality"] == lines[-1]["suboptimality"]


def test_a_run_ends_at_its_goal_and_stays_ended(tmp_path, capsys):
    flags = "--algorithm ps --lr 0.5 --steps 500 --eval-every 2 --resume --until suboptimality="
    lines = run(tmp_path, flags + "1e-6")
    assert lines[-1]["suboptimality"] <= 1e-6 < lines[-2]["suboptimality"]
    assert run(tmp_path, flags + "1e-6") == lines
    further = run(tmp_path, flags + "1e-20")
    assert further[: len(lines)] == lines and further[-1]["suboptimality"] <= 1e-20
    run(tmp_path / "other", "--until acc=90", expect=2)
    assert "logs no acc" in capsys.readouterr().err


@pytest.fixture
def libsvm(tmp_path):
    random = np.random.default_rng(0)
    rows = random.normal(size=(40, 3)).round(3)
    signs = np.where(rows[:, 0] + random.normal(size=40) > 0, 1, -1)
    lines = [f"{1 + (y > 0)} 1:{a} 2:{b} 3:{c}\r\n" for y, (a, b, c) in zip(signs, rows, strict=True)]
    (tmp_path / "data.gz").write_bytes(gzip.compress("".join(lines).encode("utf-8-sig")))
    return tmp_path / "data.gz", rows, signs


def test_logistic_regression_reaches_the_optimum_that_another_solver_finds(libsvm, tmp_path):
    from sklearn.linear_model import LogisticRegression

    path, rows, signs = libsvm
    flags = f"--task logistic --dataset {path} --split major --task-option l2=0.1 --algorithm allreduce"
    last = run(tmp_path / "run", f"{flags} --lr 2 --steps 50")[-1]
    solver = LogisticRegression(C=1 / (0.1 * 40), fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    assert toys.weights(tmp_path / "run")["x"].numpy() == pytest.approx(solver.fit(rows, signs).coef_[0])
    assert last["suboptimality"] < 1e-14

    task, near = Logistic(str(path), "iid", None, 4, 0, l2=0.1), solver.coef_[0] + [1e-5, 0, 0]
    chances = solver.predict_proba(rows)
    curvature = (chances.prod(1) * rows[:, 0] ** 2).mean() + 0.1
    assert task.exact(near)[1] == pytest.approx(curvature / 2 * 1e-10, rel=1e-3, abs=0)
    sampled = Logistic(str(path), "iid", 2, 4, 0, l2=0.1)
    draws = np.array([sampled.local(1, near, seed)[1] for seed in range(400)])
    assert draws.std(0).min() > 0.1 and draws.mean(0) == pytest.approx(task.local(1, near, 0)[1], abs=0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,0.5\n0,2\n", "not a LIBSVM file"),
        ("1 1:1\n2 1:1\n3 1:1\n", "has 3"),
        ("", "has 0"),
        ("1 1:nan\n2 1:1\n", "NaN"),
        ("1 99999999:1\n2 1:1\n", "limit"),
    ],
)
def test_a_bad_libsvm_file(text, message, tmp_path):
    (tmp_path / "data").write_text(text)
    with pytest.raises(InputError, match=message):
        Logistic(str(tmp_path / "data"), "iid", None, 1, 0)


# A model is 80 bytes, which take 10 ms on this link. On the ring a rank sends two, and in a mean 1.5 or so.
LINK = "--link-mbit 0.064 --latency-ms 1"
RING = "--graph ring --schedule fixed"


@pytest.mark.parametrize(
    ("flags", "milliseconds"),
    [
        (f"{RING} --compute-ms 5", 6 * (5 + 1 + 20)),
        ("--compute-ms 5 --wire bf16", 6 * (5 + 1 + 2.5)),
        ("--compute-ms 50 --overlap", 6 * 50),
        ("--compute-ms 5 --overlap", 5 + 5 * 11),
        ("--compute-ms 5 --average-every 3", 6 * 5 + 4 * 11 + 2 * (2 + 16)),
        ("--compute-ms 5 --algorithm allreduce", 6 * (5 + 2 + 16)),
        ("--compute-ms 5 --algorithm ps", 6 * (5 + 2 + 60)),
        ("--compute-ms 5 --algorithm local-sgd --algorithm-option period=3", 6 * 5 + 2 * (2 + 16)),
    ],
)
def test_the_modelled_time(flags, milliseconds, tmp_path):
    assert run(tmp_path, f"{flags} {LINK} --steps 6")[-1]["modelled_s"] == pytest.approx(milliseconds / 1000)


@pytest.mark.parametrize("timing", ["--overlap", "--overlap --delay 2 --budget 0.5"])
def test_noise_and_the_modelled_time_resume_exactly(timing, tmp_path):
    flags = f"--task-option noise=1 {timing} --compute-ms 3 {LINK} --eval-every 3 --log-every 1 --resume"
    whole = run(tmp_path / "a", f"{flags} --steps 9")
    run(tmp_path / "b", f"{flags} --steps 3")
    parts = run(tmp_path / "b", f"{flags} --steps 9")
    for name in ("modelled_s", "suboptimality"):
        assert [line[name] for line in parts] == [line[name] for line in whole]
    assert "modelled_s" in (tmp_path / "b/steps.jsonl").read_text()


def sweep(tmp_path, text, *flags):
    (tmp_path / "s.toml").write_text(f"out = '{tmp_path}/s'\nsteps = 30\n{text}")
    return training.run(["--config", tmp_path / "s.toml", *flags])


def test_a_mistake_in_the_report_is_named_before_any_run(tmp_path, capsys):
    assert sweep(tmp_path, "[report]\nplots = 'a.png'", "--virtual", 2) == 2
    assert "under [report], unrecognized" in capsys.readouterr().err
    assert not (tmp_path / "s").exists()


def broken():
    raise RuntimeError("a user's bug")


def test_a_failed_run_does_not_end_a_sweep(tmp_path, capsys):
    cases = f"[[case]]\nname = 'bug'\ntask = '{__name__}:broken'\n[[case]]\nlr = 1e200\n[[case]]\nlr = 0.1\n"
    assert (
        sweep(tmp_path, f"task = 'quadratic'\n{cases}[report]\ncsv = '{tmp_path}/t.csv'", "--virtual", 2) == 1
    )
    said = capsys.readouterr()
    assert "1 of 3 runs done\n  failed: bug\n  failed: lr=1e+200\n" in said.out and "diverged" in said.err
    assert toys.metrics(tmp_path / "s/lr=0.1")[-1]["step"] == 30
    assert "lr=0.1" in (tmp_path / "t.csv").read_text()


def test_a_sweep_on_a_group_resumes_where_it_stopped(tmp_path, monkeypatch):
    text, local, calls = "task = 'quadratic'\n[sweep]\nseed = [0, 1, 2]", Quadratic.local, []

    def counting(*arguments):
        calls.append(None)
        return local(*arguments)

    monkeypatch.setattr(Quadratic, "local", counting)
    monkeypatch.setattr(
        training.signals, "received", lambda: signal.SIGTERM.name if len(calls) > 70 else None
    )
    (tmp_path / "s.toml").write_text(f"out = '{tmp_path}/s'\nsteps = 30\n{text}")

    def job():
        return simulate(lambda world: training.run(["--config", tmp_path / "s.toml"], world.group), 2)

    assert job() == [75, 75] and not (tmp_path / "s/seed=2").exists()
    monkeypatch.setattr(training.signals, "received", lambda: None)
    assert job() == [0, 0]
    assert len(calls) == 2 * (3 * 30 + 5 * 2)  # no step twice; each of five starts tries the model twice
    run(tmp_path / "alone", "--virtual 2 --seed 1 --steps 30")
    assert torch.equal(toys.weights(tmp_path / "alone")["x"], toys.weights(tmp_path / "s/seed=1")["x"])


def test_a_saved_model_of_the_release_is_evaluated(tmp_path, capsys):
    folder = ROOT / "tests/fixtures/release-1/pipeline/finished"
    (tmp_path / "model.pt").write_bytes((folder / "model.pt").read_bytes())
    flags = ["--model", "release_1:network", "--dataset", "release_1:points"]
    for argv in ([str(folder), *flags], [str(tmp_path / "model.pt"), *flags]):
        assert evaluate(argv) == 0
        assert json.loads(capsys.readouterr().out) == {
            "test_acc": pytest.approx(toys.metrics(folder)[-1]["test_acc"])
        }
    assert (
        evaluate([str(folder), *flags, "--model", "mlp"]) == 2 and "does not fit" in capsys.readouterr().err
    )
    assert evaluate([str(folder), "--lr", "1"]) == 2 and "--lr has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"task": "planted:run"}, "--task planted:run"),
        ({"model": "planted:run"}, "--model planted:run"),
        ({"dataset": "planted:run"}, "--dataset planted:run"),
        ({"task": "language", "model": "someone/model"}, "--model someone/model"),
        ({"task_option": {"loader": "planted:run"}}, "--task-option loader=planted:run"),
        ({"batch_size": [4]}, "is damaged"),
    ],
)
def test_evaluate_runs_no_code_that_only_the_folder_names(tmp_path, capsys, monkeypatch, options, flag):
    (tmp_path / "planted.py").write_text("raise AssertionError('it was imported')")
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "options": options}))
    torch.save({}, tmp_path / "model.pt")
    monkeypatch.syspath_prepend(tmp_path)
    assert evaluate([str(tmp_path)]) == 2 and flag in capsys.readouterr().err
