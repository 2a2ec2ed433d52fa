"""Trainer, Lightning and accelerate under each launcher. The checks themselves are in framework_checks.py."""

import os
import subprocess
import sys

import pytest
from test_launchers import NO_MPI, torchrun

from launching import ROOT, mpirun


def each(*checks, frameworks=("transformers", "lightning", "accelerate")):
    return [f"{framework}-{check}" for check in checks for framework in frameworks]


CHECKS = {
    "mpirun": [
        "meets_on_loopback",
        *each(
            "matches_a_plain_loop",
            "matches_in_bf16_with_overlap",
            "matches_with_a_rule_that_needs_the_loss",
            "matches_when_one_rank_skips_a_step",
            "no_ordinary_step_waits",
            "resumes_exactly",
            "resumes_format_1",
            "says_what_a_checkpoint_lacks",
            "the_example_learns",
        ),
        *each("all_stop_when_all_ask", "all_stop_when_one_asks", frameworks=("transformers", "lightning")),
        "trainer_shards_a_stream_without_waiting",
        "trainer_resumes_within_an_epoch_from_the_newest_whole_checkpoint",
        "trainer_stops_early_and_ends_with_the_best_from_one_disk",
        "trainer_evaluates_each_row_of_an_uneven_stream_once",
        "trainer_stops_all_when_one_asks_within_an_accumulation",
        "trainer_trains_twice",
        "trainer_sends_only_the_adapters",
        "trainer_matches_on_a_language_model_through_a_subclass",
        "lightning_stops_early_and_keeps_the_best_though_the_ranks_metrics_differ",
        "lightning_stops_all_when_one_module_asks",
        "lightning_resumes_exactly_from_an_epochs_end_without_validation",
        "lightning_resumes_from_disks_that_are_not_shared",
        "lightning_gossips_once_a_batch_under_manual_optimization",
        "lightning_resumes_exactly_after_unfreezing",
        "accelerate_warns_of_a_padded_stream_and_its_way_out_works",
        "refuses_by_name",
        "lightning_ends_all_ranks_in_one_step_after_a_sigterm_to_one",
    ],
    "torchrun": [
        *each("matches_a_plain_loop", "no_ordinary_step_waits", "resumes_exactly"),
        *each("all_stop_when_one_asks", frameworks=("transformers", "lightning")),
    ],
    "python": each("matches_a_plain_loop", "resumes_on_another_number_of_ranks"),
}
ENV = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}


def alone(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | ENV, capture_output=True, text=True, timeout=300)


LAUNCHERS = {
    "mpirun": lambda *arguments: mpirun(2, *arguments, env=ENV, timeout=380),
    "torchrun": lambda *arguments: torchrun(2, *arguments),
    "python": alone,
}


@pytest.mark.parametrize(
    "launcher",
    ["mpirun", *(pytest.param(name, marks=pytest.mark.any_mpi) for name in ("torchrun", "python"))],
)
def test_the_frameworks(launcher, tmp_path, monkeypatch):
    for name, value in ENV.items():
        monkeypatch.setitem(NO_MPI, name, value)
    job = LAUNCHERS[launcher](ROOT / "tests/framework_checks.py", tmp_path, *CHECKS[launcher])
    passed = [line.removeprefix("passed ") for line in job.stdout.splitlines() if line.startswith("passed ")]
    assert (passed, job.returncode) == (CHECKS[launcher], 0), job.stderr[-5000:]
