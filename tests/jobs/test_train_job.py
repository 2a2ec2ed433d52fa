"""What needs real processes: exit codes, the launcher's signals, and ranks that are killed."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import toys
from launching import is_open_mpi, mpirun, start

TESTS = str(Path(toys.__file__).parent)
TRAIN = ["-m", "decentsgd.train", *toys.FLAGS, "--device", "cpu"]


def train(ranks, out, *flags, fault="", **options):
    return mpirun(
        ranks, *TRAIN, "--out", out, *flags, env={"PYTHONPATH": TESTS, "TOY_FAULT": fault}, **options
    )


def with_torch_import(tmp_path, statement):
    """The environment of a job that runs `statement` when it first imports torch."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "class Finder:\n"
        "    def find_spec(self, name, *rest):\n"
        f"        if name == 'torch': {statement}\n"
        "sys.meta_path.insert(0, Finder())\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), TESTS])}


@pytest.mark.parametrize(
    ("flags", "message"), [("--lr fast", "--lr: expected"), ("--graph graph0", "8 nodes")]
)
def test_a_bad_flag_is_reported_once_and_before_torch_loads(tmp_path, flags, message):
    job = mpirun(3, *TRAIN, *flags.split(), cwd=tmp_path, env=with_torch_import(tmp_path, "os._exit(9)"))
    assert job.returncode == 2
    assert job.stderr.count("error: ") == job.stderr.count(message) == 1
    assert "Traceback" not in job.stderr and not (tmp_path / "runs").exists()


def test_signals_and_kills_lose_nothing(tmp_path):
    flags, out = ["--epochs", "4", "--overlap", "--checkpoint-every", "4", "--resume"], tmp_path / "run"
    straight = toys.train(None, tmp_path / "straight", *flags, "--virtual", "2")

    early = with_torch_import(tmp_path, "signal.raise_signal(signal.SIGTERM)")
    job = mpirun(2, *TRAIN, "--out", out, *flags, env=early)
    assert job.returncode == 75 and job.stdout.count("received SIGTERM") == 1

    assert train(2, out, *flags, fault="1:22:SIGKILL").returncode not in (0, 2, 75)
    assert len(toys.metrics(out)) == 1
    job = train(2, out, *flags)
    assert job.returncode == 0 and "resuming after step 24" in job.stdout
    toys.assert_same_run(out, straight)


def test_a_person_sees_a_bar_and_can_stop_the_job_through_the_launcher(tmp_path):
    screen, terminal = pty.openpty()
    arguments = [*TRAIN, "--out", tmp_path, "--epochs", "100000"]
    with start(2, *arguments, env={"PYTHONPATH": TESTS}, stdout=terminal) as job:
        os.close(terminal)
        shown = b""
        while b"2/100000  loss" not in shown:
            shown += os.read(screen, 4096)
        job.send_signal(signal.SIGUSR1)
        while b"received SIGUSR1" not in shown:
            shown += os.read(screen, 4096)
        assert job.wait(120) == 75
    os.close(screen)
    assert (b"step/s" in shown) != is_open_mpi()
    assert toys.manifest(toys.checkpoints(tmp_path)[-1])["epoch"] == len(toys.metrics(tmp_path))


def test_a_launcher_that_starts_separate_jobs_is_refused(tmp_path):
    env = {**os.environ, "WORLD_SIZE": "4", "RANK": "0"}
    job = subprocess.run([sys.executable, *TRAIN], env=env, cwd=tmp_path, capture_output=True, timeout=120)
    assert job.returncode == 2 and b"mpirun -np 4" in job.stderr


def exported_accuracy(model, out):
    x, y = toys.blobs()[1].tensors
    model.load_state_dict(toys.weights(out))
    return 100 * (model.eval()(x).argmax(1) == y).sum().item() / len(y)


@pytest.mark.openmpi
def test_the_others_finish_when_rank_0_and_then_its_successor_die(tmp_path):
    flags = ["--graph", "ring", "--overlap", "--survive", "--epochs", "5"]
    job = train(4, tmp_path, *flags, fault="0:11:SIGKILL,1:20:SIGKILL", ulfm=True)
    assert job.returncode == 0, job.stderr
    assert [job.stdout.count(text) for text in ("rank 0 died", "rank 1 died", "done:")] == [1, 1, 1]
    lines = toys.metrics(tmp_path)
    assert [line["ranks"] for line in lines] == [4, 3, 2, 2, 2]
    assert [line["step"] for line in lines] == [8, 16, 26, 41, 56]
    assert lines[-1]["test_acc"] == pytest.approx(exported_accuracy(toys.noisy(), tmp_path))
    assert lines[-1]["test_acc"] > 70


@pytest.mark.openmpi
def test_the_share_of_a_rank_that_dies_in_the_evaluation_is_counted(tmp_path):
    flags = ["--algorithm", "allreduce", "--model", "toys:plain", "--survive", "--epochs", "1"]
    job = train(3, tmp_path, *flags, fault="1:test2:SIGKILL", ulfm=True)
    assert job.returncode == 0, job.stderr
    (line,) = toys.metrics(tmp_path)
    assert line["ranks"] == 2
    assert line["test_acc"] == pytest.approx(exported_accuracy(toys.plain(), tmp_path))


@pytest.mark.openmpi
def test_a_graph_that_falls_apart_saves_and_stops(tmp_path):
    flags = ["--graph", "star", "--survive", "--epochs", "4", "--resume"]
    job = train(3, tmp_path, *flags, fault="0:12:SIGKILL", ulfm=True)
    assert job.stdout.count("fallen into 2 parts") == 1
    assert not (tmp_path / "model.pt").exists()
    job = train(2, tmp_path, *flags, ulfm=True)
    assert job.returncode == 0 and "from the averaged model" in job.stdout
    assert [line["epoch"] for line in toys.metrics(tmp_path)] == [1, 2, 3, 4]


def test_ctrl_c_ends_the_job_in_a_few_lines(tmp_path):
    with start(2, *TRAIN, "--epochs", "10000", "--out", tmp_path, env={"PYTHONPATH": TESTS}) as job:
        assert any(line.startswith("epoch") for line in job.stdout)
        job.send_signal(signal.SIGINT)
        output = "".join(job.communicate(timeout=60))
    assert "Traceback" not in output and (is_open_mpi() or output.count("interrupted; --resume") == 1)
