"""Trainer, Lightning and accelerate under each launcher. The checks themselves are in framework_checks.py."""

import os
import subprocess
import sys

import pytest

from launching import ROOT, mpirun


def each(*checks, frameworks=("transformers", "lightning", "accelerate")):
    return [f"{framework}-{check}" for check in checks for framework in frameworks]


UNDER_MPIRUN = [
    "meets_on_loopback",
    *each("the_example_learns", "no_ordinary_step_waits"),
    "lightning-each_disk_is_pruned_and_any_one_is_enough",
    "lightning_ends_all_ranks_in_one_step_after_a_sigterm_to_one",
]
UNDER_TORCHRUN = [
    *each(
        "matches_a_plain_loop",
        "matches_in_bf16_with_a_rule_that_needs_the_loss",
        "matches_when_one_rank_skips_a_step",
        "resumes_exactly",
        "resumes_format_1",
        "goes_on_with_whatever_rank_files_there_are",
        "a_failed_save_leaves_the_checkpoint_before",
    ),
    *each("each_disk_is_pruned_and_any_one_is_enough", frameworks=("transformers", "accelerate")),
    *each(
        "all_stop_when_all_or_one_ask",
        "training_goes_on_from_what_validation_leaves",
        "resumes_exactly_after_unfreezing_and_a_new_optimizer",
        frameworks=("transformers", "lightning"),
    ),
    "trainer_shards_a_stream_without_waiting",
    "trainer_resumes_within_an_epoch_from_the_newest_whole_checkpoint",
    "trainer_stops_early_ends_with_the_best_and_goes_on_from_it",
    "trainer_evaluates_each_row_of_an_uneven_stream_once",
    "trainer_stops_all_when_one_asks_within_an_accumulation",
    "trainer_evaluates_and_ends_with_one_model_of_a_schedule_free_optimizer",
    "trainer_gives_tensorboard_each_ranks_stats",
    "trainer_sends_only_the_adapters",
    "trainer_matches_on_a_language_model_through_a_subclass",
    "lightning_stops_early_and_keeps_the_best_though_the_ranks_metrics_differ",
    "lightning_stops_all_when_one_module_asks",
    "lightning_resumes_exactly_from_an_epochs_end_without_validation",
    "lightning_started_afresh_overwrites_nothing_on_another_disk",
    "lightning_saves_to_a_url_and_after_an_error_without_the_other_ranks",
    "lightning_saves_and_requeues_when_slurm_signals_one_rank",
    "lightning_gossips_once_an_update_however_it_is_made",
    "lightning_weight_averaging_gives_the_average_of_the_means",
    "accelerate_gathers_each_row_of_a_stream_once",
    "accelerate_gossips_once_a_round_of_any_optimizers",
    "refuses_by_name",
]
ALONE = each("matches_a_plain_loop", "resumes_on_another_number_of_ranks")
ENV = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}


def require_passed(job, checks):
    passed = [line.removeprefix("passed ") for line in job.stdout.splitlines() if line.startswith("passed ")]
    assert (passed, job.returncode) == (checks, 0), job.stderr[-8000:]


def test_under_mpirun(tmp_path):
    require_passed(
        mpirun(2, ROOT / "tests/framework_checks.py", tmp_path, *UNDER_MPIRUN, env=ENV), UNDER_MPIRUN
    )


@pytest.mark.any_mpi
def test_under_torchrun_and_alone(tmp_path):
    command = [
        sys.executable,
        ROOT / "tests/framework_forks.py",
        tmp_path,
        *map(" ".join, (UNDER_TORCHRUN, ALONE)),
    ]
    env = os.environ | ENV | {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=380)
    require_passed(job, UNDER_TORCHRUN + ALONE)
