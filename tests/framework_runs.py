"""One small job, written for each framework as its users would write it, and once as a plain loop."""

import copy
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

import decentsgd
from decentsgd.integrations import accelerate as with_accelerate
from decentsgd.integrations.lightning import GossipStrategy
from decentsgd.integrations.transformers import GossipTrainer

BATCH, ACCUMULATE, COUNT = 4, 2, 48
FEW_BYTES = {"traffic": 0.05, "overlap": True}
NEWEST = "newest"  # as a job's checkpoint to resume from

world = decentsgd.init()

close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)
same = partial(torch.testing.assert_close, rtol=0, atol=0)

_x = torch.randn(COUNT, 4, generator=torch.Generator().manual_seed(0))
SAMPLES = [{"x": x, "labels": (x[0] * x[1] > 0).long(), "number": number} for number, x in enumerate(_x)]


class Net(nn.Module):
    """It has buffers, and it notes what it is given and what it was when it was evaluated."""

    def __init__(self, seed=0, dropout=0.0, width=32):
        super().__init__()
        torch.manual_seed(seed)
        hidden = nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(dropout)
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))
        self.batches, self.evaluated = [], {}
        self.factor = lambda batch: 1.0  # on the loss of the batch of that number

    def forward(self, x, labels, number):
        factor = 1.0
        if self.training:
            factor = self.factor(len(self.batches))
            self.batches.append({"x": x, "labels": labels, "number": number})
        else:
            self.evaluated[len(self.batches) // ACCUMULATE] = weights(self)
        return {"loss": factor * nn.functional.cross_entropy(self.layers(x), labels)}


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


def on_all_ranks(model):
    first, *others = world.group.allgather(weights(model))
    for other in others:
        same(other, first)
    return first


def names_in(folder, pattern="*"):
    world.group.barrier()
    return sorted(path.name for path in folder.glob(pattern))


@dataclass
class Job:
    """With two ranks, an epoch is three steps. Given `saves`, it evaluates and saves after each."""

    out: Path
    gossip: dict = field(default_factory=lambda: FEW_BYTES)
    epochs: int = 4
    clip: float = 0.5
    precision: str = "no"  # or "bf16", or "scaled" for a gradient scaler
    saves: bool = False
    keeps_one: bool = False
    resume: Any = None
    log_every: int = 1000
    stops: Any = lambda step: False
    callbacks: list = field(default_factory=list)
    more: dict = field(default_factory=dict)  # the framework's own arguments

    def optimizers(self, model, speed=1):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9 ** (step / speed))

    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=64.0, enabled=self.precision == "scaled")


@dataclass
class Result:
    gossip: Any
    logs: dict  # by step
    trainer: Any = None


def plain(job, model, batches, autocast=None):
    """The reference, on given batches. Returns Gossip, and the mean and the logs after each step."""
    (optimizer, scheduler), scaler = job.optimizers(model), job.scaler()
    gossip, after = decentsgd.Gossip(model, optimizer=optimizer, **job.gossip), {}
    for start in range(0, len(batches), ACCUMULATE):
        total = 0
        for batch in batches[start : start + ACCUMULATE]:
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = model(**batch)["loss"] / ACCUMULATE
            scaler.scale(loss).backward()
            total += loss.detach()
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        scaler.step(optimizer)
        scaler.update()
        gossip.step(total if gossip.algorithm.uses_loss else None)
        scheduler.step()
        optimizer.zero_grad()
        figures = {}
        if gossip.steps % job.log_every == 0:
            figures = {"disagreement": gossip.disagreement(exact=False), "bytes_sent": gossip.bytes_sent}
        with gossip.averaged():
            after[gossip.steps] = weights(model), figures
    gossip.average()
    return gossip, after


def training_arguments(out, kind=TrainingArguments, **more):
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves an earlier run's there
    usual = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    return kind(str(out), per_device_train_batch_size=BATCH, **usual | more)


class OnTransformers:
    def run(self, job, model, data=SAMPLES):
        class Stops(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= job.stops(state.global_step)

        when = "epoch" if job.saves else "no"
        more = {"save_strategy": when, "eval_strategy": when, "logging_steps": job.log_every}
        more |= {"save_total_limit": 1} if job.keeps_one else {}
        more |= {"bf16": True, "use_cpu": True} if job.precision == "bf16" else {}
        arguments = training_arguments(
            job.out,
            num_train_epochs=job.epochs,
            gradient_accumulation_steps=ACCUMULATE,
            max_grad_norm=job.clip,
            **more | job.more,
        )
        self.trainer = trainer = GossipTrainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=SAMPLES[:16],
            optimizers=job.optimizers(model),
            callbacks=[Stops(), *job.callbacks],
            gossip=job.gossip,
        )
        trainer.remove_callback(PrinterCallback)
        if job.precision == "scaled":  # on a CPU, fp16=True makes none
            trainer.accelerator.scaler = job.scaler()
        trainer.train(job.resume == NEWEST or job.resume)
        return Result(
            trainer.gossip, {row["step"]: row for row in trainer.state.log_history if "loss" in row}, trainer
        )

    def checkpoint(self, out, step):
        return out / f"checkpoint-{step}"

    def saved_weights(self, checkpoint):
        return load_file(checkpoint / "model.safetensors")


class Module(lightning.LightningModule):
    def __init__(self, net, job):
        super().__init__()
        self.net, self.job = net, job

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch)["loss"], batch_size=BATCH)  # each rank's own

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimizers(self.net)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        if "bytes_sent" in metrics:
            self.rows[step + 1] = metrics


class OnOwnDisk(ModelCheckpoint):
    """Lightning gives all ranks rank 0's path. On one machine, other disks must have other paths."""

    def setup(self, *args, **kwargs):
        own = self.dirpath
        super().setup(*args, **kwargs)
        self.dirpath = own

    def load_state_dict(self, state):
        def here(value):
            return value.replace(state["dirpath"], self.dirpath) if isinstance(value, str) else value

        super().load_state_dict({name: here(value) for name, value in state.items()})


class OnLightning:
    def run(self, job, model, data=SAMPLES, module=Module):
        def after_batch(trainer, *_):
            trainer.should_stop |= job.stops(trainer.global_step)

        more, logger = dict(job.more), Rows()
        callbacks = [LambdaCallback(on_train_batch_end=after_batch), *job.callbacks]
        if job.saves:
            kept = (
                {"save_last": "link"}
                if job.keeps_one
                else {"save_top_k": -1, "enable_version_counter": False}
            )
            callbacks.append(OnOwnDisk(job.out, "{step}", save_on_train_epoch_end=False, **kept))
        if job.precision == "scaled":
            more["plugins"] = MixedPrecision("16-mixed", "cpu", job.scaler())
        usual = {
            "max_epochs": job.epochs,
            "accumulate_grad_batches": ACCUMULATE,
            "gradient_clip_val": job.clip or None,
            "precision": "bf16-mixed" if job.precision == "bf16" else None,
            "limit_val_batches": 2 if job.saves else 0,
            "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
        }
        trainer = lightning.Trainer(
            strategy=GossipStrategy(**job.gossip),
            accelerator="cpu",
            default_root_dir=job.out,
            callbacks=callbacks,
            logger=logger,
            log_every_n_steps=job.log_every,
            enable_progress_bar=False,
            enable_model_summary=False,
            **usual | more,
        )
        loaders = DataLoader(data, BATCH, shuffle=True), DataLoader(SAMPLES, BATCH)
        trainer.fit(module(model, job), *loaders, ckpt_path="last" if job.resume == NEWEST else job.resume)
        return Result(trainer.strategy.gossip, logger.rows, trainer)

    def checkpoint(self, out, step):
        return out / f"step={step}.ckpt"

    def saved_weights(self, checkpoint):
        return {
            name.removeprefix("net."): each for name, each in torch.load(checkpoint)["state_dict"].items()
        }


def forget_accelerators():
    """accelerate expects one Accelerator a process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class OnAccelerate:
    def run(self, job, model, data=SAMPLES):
        forget_accelerators()
        accelerator = Accelerator(
            gradient_accumulation_steps=ACCUMULATE,
            mixed_precision="bf16" if job.precision == "bf16" else "no",
            project_config=ProjectConfiguration(
                job.out, automatic_checkpoint_naming=job.keeps_one, total_limit=1
            ),
            **job.more,
        )
        if job.precision == "scaled":
            accelerator.scaler = job.scaler()
        loader = DataLoader(data, BATCH)
        model, optimizer, scheduler, loader, gossip = with_accelerate.prepare(
            accelerator, model, *job.optimizers(model, accelerator.num_processes), loader, **job.gossip
        )
        if job.resume:
            accelerator.load_state(None if job.resume == NEWEST else job.resume)
        logs, done = {}, scheduler.scheduler.last_epoch // 6  # it counts the steps of both ranks
        for epoch in range(done, job.epochs):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model.train()(**batch)["loss"])
                    if accelerator.sync_gradients and job.clip:
                        accelerator.clip_grad_norm_(model.parameters(), job.clip)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and gossip.steps % job.log_every == 0:
                    logs[gossip.steps] = with_accelerate.metrics(accelerator)
            if job.saves:
                with gossip.averaged(), torch.no_grad():
                    model.eval()(**batch)
                accelerator.project_configuration.iteration = epoch
                accelerator.save_state(self.checkpoint(job.out, gossip.steps))
        gossip.average()
        return Result(gossip, logs)

    checkpoint, saved_weights = OnTransformers.checkpoint, OnTransformers.saved_weights


HF, LIGHTNING, ACCELERATE = OnTransformers(), OnLightning(), OnAccelerate()
FRAMEWORKS = {"transformers": HF, "lightning": LIGHTNING, "accelerate": ACCELERATE}
