"""Checks of the integrations' checkpoints. framework_checks.py runs them."""

import errno
import logging
import os
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import transformers
from lightning.pytorch import callbacks

from decentsgd.algorithms import Outer
from decentsgd.errors import Failure
from framework_runs import (
    HF,
    LIGHTNING,
    NEWEST,
    Job,
    Net,
    close,
    names_in,
    on_all_ranks,
    same,
    weights,
    world,
)
from launching import ROOT

FIXTURES = ROOT / "tests/fixtures/frameworks-v1"


@contextmanager
def noting(text):
    """Rank 0 logs a sentence that holds the text."""
    logging.getLogger("decentsgd").addHandler(handler := BufferingHandler(100))
    yield
    logging.getLogger("decentsgd").removeHandler(handler)
    assert world.rank or any(text in each.getMessage() for each in handler.buffer), text


@contextmanager
def alone(rank=0):
    """Yields whether this is the rank that may change files, while the others wait."""
    world.group.barrier()
    yield world.rank == rank
    world.group.barrier()


def files_in(folder):
    with alone():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# In every framework


def resumes_exactly(framework, out):
    """With dropout, something in flight, and a scaler that differs between the ranks."""
    job, model = Job(out / "straight", epochs=2, clip=0, precision="scaled", saves=True), Net(dropout=0.2)
    model.factor = lambda batch: torch.inf if (world.rank, batch) == (1, 3) else 1.0
    straight = framework.run(job, model)
    again = replace(job, out=out / "again", resume=framework.checkpoint(job.out, 3))
    resumed = framework.run(again, other := Net(seed=1, dropout=0.2))
    assert len(other.batches) == len(model.batches) // 2
    same(weights(other), weights(model))
    assert (resumed.gossip.steps, resumed.gossip.bytes_sent) == (6, straight.gossip.bytes_sent)
    name = f"**/*gossip-rank{world.rank}-of-2.pt"
    last = [[p for p in each.out.glob(name) if "6" in str(p.relative_to(out))] for each in (job, again)]
    (one,), (another,) = ([torch.load(path)["parts"] for path in paths] for paths in last)
    scaler = "precision" if framework is LIGHTNING else "scaler"
    assert one[scaler] == another[scaler] and one[scaler]["scale"] == 64 / (1 + world.rank)


def starts_from_the_saved_mean(framework, job, model):
    """Returns the count of steps that gossip went on from."""
    before = []
    model.factor = lambda batch: before.append(weights(model)) or 1.0
    gossip = framework.run(job, model).gossip
    close(before[0], framework.saved_weights(job.resume))
    return gossip.steps - len(model.batches) // 2


def stored_job(out, framework):
    """The job whose checkpoint after step 3 is in the fixtures, beside the weights that it ended with."""
    options = {"budget": 0.5, "drift": 0.05, "outer": Outer(0.9, 0.5), "overlap": True}
    stored = framework.checkpoint(FIXTURES / out.name.split("-")[0], 3)
    return Job(out, options, epochs=2, saves=True, resume=stored)


def resumes_format_1(framework, out):
    job = stored_job(out, framework)
    framework.run(job, model := Net(seed=1, width=4))
    torch.testing.assert_close(weights(model), torch.load(job.resume.parent / "end.pt"), rtol=1e-4, atol=1e-4)


def resumes_on_another_number_of_ranks(framework, out):
    assert starts_from_the_saved_mean(framework, stored_job(out, framework), Net(seed=1, width=4)) == 3


def goes_on_with_whatever_rank_files_there_are(framework, out):
    framework.run(job := Job(out, epochs=1, saves=True), Net())
    again = replace(job, out=out / "again", epochs=2, resume=framework.checkpoint(out, 3))
    first, second = sorted(out.glob("**/*gossip-rank*"))
    with alone() as acts:
        if acts:
            first.write_bytes(first.read_bytes()[:999])
    with noting("no usable file for rank 0"):
        assert starts_from_the_saved_mean(framework, again, Net(seed=1)) == 3

    # As if DDP had since saved other weights under this name.
    kept, ended = second.read_bytes(), []
    framework.run(job, Net(seed=2))
    with alone() as acts:
        if acts:
            first.unlink()
            second.write_bytes(kept)
    for model in (Net(seed=3), Net(seed=4)):
        with noting("gossip starts afresh"):
            assert starts_from_the_saved_mean(framework, again, model) == 0
        ended.append(weights(model))
    same(*ended)  # nothing is left of the weights from before the load


def a_failed_save_leaves_the_checkpoint_before(framework, out):
    """The disk fills up at one rank's own file, and then at the framework's files."""
    framework.run(job := Job(out, epochs=1, saves=True), Net())
    before, plain_save = files_in(out), torch.save
    for fails in (
        lambda content: "gossip" in content and world.rank == 1,
        lambda content: "gossip" not in content,
    ):

        def save(content, *args, fails=fails, **kwargs):
            if isinstance(content, dict) and fails(content):
                raise OSError(errno.ENOSPC, "No space left")
            plain_save(content, *args, **kwargs)

        with mock.patch("torch.save", save), pytest.raises((Failure, OSError), match="No space left"):
            framework.run(job, Net(seed=1))
        assert files_in(out) == before


def each_disk_is_pruned_and_any_one_is_enough(framework, out):
    def run(name, epochs, model, resume=None):
        return framework.run(replace(job, out=out / name, epochs=epochs, resume=resume), model)

    job, mine, other = Job(out, saves=True, keeps_one=True), str(world.rank), str(1 - world.rank)
    run(f"straight {mine}", 3, straight := Net())
    run(f"older {mine}", 1, Net())
    run(mine, 2, Net())
    (own,) = (out / mine).glob("**/*gossip-rank*")
    assert torch.load(own)["gossip"]["steps"] == 6
    assert len([*(out / mine).glob("**/*.safetensors"), *(out / mine).glob("step*.ckpt")]) == 1
    mean = framework.saved_weights(own.with_name("step=6.ckpt") if framework is LIGHTNING else own.parent)
    shutil.copytree(out / mine, out / f"swapped {other}", symlinks=True)
    if world.rank == 1:
        shutil.copytree(out / mine, out / "lost 1", symlinks=True)
    world.group.barrier()

    run(f"swapped {mine}", 3, swapped := Net(seed=1), NEWEST)
    same(weights(swapped), weights(straight))
    for name, lacking in ((f"lost {mine}", 0), ("older 1" if world.rank else "0", 1)):
        model, starts = Net(seed=1), []
        model.factor = lambda batch, model=model, starts=starts: starts.append(weights(model)) or 1.0
        with noting(f"no usable file for rank {lacking}"):
            assert run(name, 3, model, NEWEST).gossip.steps == 9
        close(starts[0], mean)


def resumes_exactly_after_unfreezing_and_a_new_optimizer(framework, out):
    def run(folder, resume=None):
        first = (model := Net()).layers[0].requires_grad_(False)
        model.register_parameter("teacher", torch.nn.Parameter(torch.zeros(2), requires_grad=False))

        def before_step(step, renew):
            first.requires_grad_(step >= 2)
            model.teacher.data.lerp_(model.layers[-1].bias.data, 0.5)
            if step == 1:
                renew()

        class Changes(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                before_step(state.global_step, renew)

        def renew():
            HF.trainer.optimizer, HF.trainer.lr_scheduler = job.optimizers(model)

        changes = callbacks.LambdaCallback(
            on_train_batch_start=lambda trainer, *_: before_step(
                trainer.global_step, lambda: trainer.strategy.setup_optimizers(trainer)
            )
        )
        job = Job(
            folder, epochs=2, saves=True, resume=resume, callbacks=[Changes() if framework is HF else changes]
        )
        framework.run(job, model)
        return weights(model)

    straight = run(out)
    same(run(out / "again", framework.checkpoint(out, 3)), straight)


# Trainer


def trainer_resumes_within_an_epoch_from_the_newest_whole_checkpoint(out):
    job = Job(out, more={"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2})
    HF.run(job, model := Net(dropout=0.2))
    assert names_in(out) == ["checkpoint-12", "checkpoint-8"]
    with alone() as acts:
        if acts:  # a kill has cut one save short, and come in the middle of rewriting the other
            (out / "checkpoint-12/trainer_state.json").write_text('{"global_')
            (out / "checkpoint-8").rename(out / ".checkpoint-8.previous")
            (out / "checkpoint-8").mkdir()
    HF.run(replace(job, resume=True), other := Net(seed=1, dropout=0.2))
    assert len(other.batches) == 8
    same(weights(other), weights(model))


# Lightning


def lightning_stops_early_and_keeps_the_best_though_the_ranks_metrics_differ(out):
    best = callbacks.ModelCheckpoint(out, "{val_loss:.5f}", "val_loss", save_last="link")
    early = callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)
    job = Job(out, epochs=9, callbacks=[best, early], more={"limit_val_batches": 2})
    result = LIGHTNING.run(job, model := Net())
    assert result.gossip.steps == 9
    on_all_ranks(model)
    name = world.group.bcast(Path(best.best_model_path).name)
    assert names_in(out) == ["last.ckpt", name, *(f"{name}.gossip-rank{rank}-of-2.pt" for rank in (0, 1))]
    result.trainer.validate(dataloaders=result.trainer.val_dataloaders, ckpt_path="best", verbose=False)
    same(on_all_ranks(model), LIGHTNING.saved_weights(out / name))


def lightning_resumes_exactly_from_an_epochs_end_without_validation(out):
    def run(folder, model, resume=None):
        saves = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
        LIGHTNING.run(Job(folder, epochs=2, resume=resume, callbacks=[saves]), model)
        return weights(model)

    straight = run(out, Net(dropout=0.2))
    same(run(out / "again", Net(seed=1, dropout=0.2), out / "step=3.ckpt"), straight)


def lightning_started_afresh_overwrites_nothing_on_another_disk(out):
    job = Job(out / str(world.rank), epochs=1, saves=True, keeps_one=True)
    LIGHTNING.run(job, Net())
    before = files_in(out / "1")
    if world.rank == 0:
        shutil.rmtree(job.out)
    LIGHTNING.run(job, Net(seed=1))
    assert before.items() < files_in(out / "1").items()


def lightning_saves_to_a_url_and_after_an_error_without_the_other_ranks(out):
    def fails(trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("memory://a.ckpt")
            raise KeyError("the user's")

    with_error = [
        callbacks.LambdaCallback(on_train_batch_end=fails),
        callbacks.OnExceptionCheckpoint(out, "b"),
    ]
    with pytest.raises(KeyError, match="the user's"):
        LIGHTNING.run(Job(out, callbacks=with_error), model := Net())
    assert names_in(out) == ["b.ckpt"]
    if world.rank == 0:
        same(LIGHTNING.saved_weights(out / "b.ckpt"), weights(model))
        with fsspec.open("memory://a.ckpt") as file:
            assert torch.load(file)["global_step"] == 2


def lightning_saves_and_requeues_when_slurm_signals_one_rank(out):
    model = Net()
    model.factor = lambda batch: (
        ((world.rank, batch) == (1, 2) and os.kill(os.getpid(), signal.SIGUSR1)) or 1.0
    )
    with (
        mock.patch.dict(os.environ, SLURM_JOB_ID="7"),
        mock.patch("lightning.pytorch.plugins.environments.SLURMEnvironment.detect", lambda: True),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as call,
    ):
        LIGHTNING.run(job := Job(out, epochs=2), model)
    assert call.call_args_list == [mock.call(["scontrol", "requeue", "7"])] * (world.rank == 0)
    LIGHTNING.run(replace(job, resume=out / "hpc_ckpt_1.ckpt"), resumed := Net(seed=1))
    same(weights(resumed), weights(model))
