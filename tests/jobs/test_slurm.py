"""The scripts of launch/ on a real Slurm."""

import json
import os

import pytest
import slurm_cluster
import stand_in
from slurm_cluster import output
from stand_in import LAUNCH, starts

import toys


@pytest.fixture(scope="module")
def slurm():
    if reason := slurm_cluster.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    with slurm_cluster.running() as cluster:
        yield cluster


def warn(slurm, job, folder):
    """The job saves and requeues itself."""
    slurm.run("scancel", "--signal=USR1", job)


def kill_and_requeue(slurm, job, folder):
    """The ranks cannot clean up, and come back on the same node with the same job and step id."""
    slurm.run("scancel", "--signal=KILL", f"{job}.0")
    assert slurm.ended(job, folder)["JobState"] == "FAILED"
    slurm.run("scontrol", "requeue", job)


@pytest.mark.parametrize("interrupt", [warn, kill_and_requeue])
def test_an_interrupted_job_starts_again_and_finishes(slurm, tmp_path, interrupt):
    flags = [*toys.FLAGS, "--model", "toys:dawdling", "--epochs", "8"]
    job = slurm.submit("-n", "2", LAUNCH / "train.sbatch", *flags, cwd=tmp_path)
    run = tmp_path / "runs" / f"slurm-{job}"
    metrics = run / "metrics.jsonl"

    def training_or_over():
        return (metrics.exists() and metrics.read_text()) or slurm.job(job)["JobState"] == "FAILED"

    slurm.wait_for(training_or_over, "the first epoch", logs=tmp_path)
    assert metrics.exists(), output(tmp_path)
    interrupt(slurm, job, tmp_path)

    record = slurm.ended(job, tmp_path)
    assert (record["JobState"], record["Restarts"]) == ("COMPLETED", "1"), output(tmp_path)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [(line["epoch"], line["ranks"]) for line in lines] == [(epoch, 2) for epoch in range(1, 9)]
    assert lines[-1]["test_acc"] > 60
    assert (run / "model.pt").exists()


@pytest.mark.any_mpi
def test_a_sweep_runs_each_budget_and_requeues_only_the_task_that_stopped(slurm, tmp_path):
    # The last task, which shares its id with the whole array, is the one that stops.
    stop_once = "sys.exit(75 if '1.00' in flags and 'SLURM_RESTART_COUNT' not in os.environ else 0)"
    stand_in.install(tmp_path, then=stop_once)
    job = slurm.submit("-n", "2", "--array=5,100", LAUNCH / "sweep.sbatch", "--graph", "a b", cwd=tmp_path)
    records = [slurm.ended(f"{job}_{index}", tmp_path) for index in (5, 100)]
    states = [(record["JobState"], record["Restarts"]) for record in records]
    assert states == [("COMPLETED", "0"), ("COMPLETED", "1")], output(tmp_path)
    assert [len(ranks) for ranks in starts(tmp_path)] == [2, 2, 2]
    assert {tuple(ranks[0]["flags"][-6:]) for ranks in starts(tmp_path)} == {
        ("--budget", "0.05", "--out", f"runs/sweep-{job}/budget-5", "--graph", "a b"),
        ("--budget", "1.00", "--out", f"runs/sweep-{job}/budget-100", "--graph", "a b"),
    }


@pytest.mark.any_mpi
def test_a_sweep_refuses_one_folder_for_all_budgets(slurm, tmp_path):
    job = slurm.submit("--array=50", LAUNCH / "sweep.sbatch", "--out=run", cwd=tmp_path)
    assert slurm.ended(f"{job}_50", tmp_path)["ExitCode"] == "2:0"
    assert "SWEEP_OUT" in output(tmp_path)


@pytest.mark.parametrize(
    ("script", "options", "cpus", "gpus"),
    [
        ("train.sbatch", ["--exclusive"], 8, None),
        ("train-gpu.sbatch", ["--cpus-per-gpu=4"], 4, "0,1"),
    ],
)
def test_the_ranks_get_all_that_the_job_has(slurm, tmp_path, script, options, cpus, gpus):
    stand_in.install(tmp_path)
    job = slurm.submit("-n", "2", *options, LAUNCH / script, cwd=tmp_path)
    assert slurm.ended(job, tmp_path)["JobState"] == "COMPLETED", output(tmp_path)
    (ranks,) = starts(tmp_path)
    assert [rank["environment"]["SLURM_CPUS_PER_TASK"] for rank in ranks] == [str(cpus)] * 2
    if gpus:
        assert [rank["environment"]["CUDA_VISIBLE_DEVICES"] for rank in ranks] == [gpus] * 2
        assert ranks[0]["flags"][-2:] == ["--device", "cuda"]


@pytest.mark.any_mpi
def test_an_array_of_gpu_jobs_loses_no_task(slurm, tmp_path):
    stand_in.install(tmp_path)
    job = slurm.submit("-n", "1", "--array=1-2", LAUNCH / "train-gpu.sbatch", cwd=tmp_path)
    states = [slurm.ended(f"{job}_{index}", tmp_path)["JobState"] for index in (1, 2)]
    assert states == ["COMPLETED"] * 2 and len(starts(tmp_path)) == 2, output(tmp_path)


def test_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    stand_in.install(tmp_path, then="while not stops:\n    time.sleep(0.05)\nsys.exit(75)")
    job = slurm.submit("-n", "2", LAUNCH / "train.sbatch", cwd=tmp_path)
    slurm.wait_for(lambda: starts(tmp_path), "the ranks to start", logs=tmp_path)
    slurm.run("scancel", job)
    record = slurm.ended(job, tmp_path)
    assert (record["JobState"], record["Restarts"]) == ("CANCELLED", "0")


def test_a_dead_rank_fails_the_job_instead_of_hanging_it(slurm, tmp_path):
    stand_in.install(tmp_path, then="os.kill(os.getpid(), signal.SIGKILL) if comm.rank else time.sleep(600)")
    wait = "--export=ALL,DECENTSGD_EXIT_WAIT=1"
    job = slurm.submit("-n", "2", wait, LAUNCH / "train.sbatch", cwd=tmp_path)
    record = slurm.ended(job, tmp_path)
    assert (record["JobState"], record["Restarts"]) == ("FAILED", "0")
    assert len(starts(tmp_path)) == 1, output(tmp_path)
