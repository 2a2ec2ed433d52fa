"""Checks of the integrations, many to a launch: `framework_checks.py FOLDER NAME...` on each rank."""

import gc
import logging
import os
import runpy
import shutil
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers.integrations import TensorBoardCallback

import decentsgd
import framework_checkpoints
from decentsgd import InputError
from decentsgd.integrations.accelerate import prepare
from decentsgd.integrations.lightning import GossipStrategy
from decentsgd.integrations.transformers import GossipTrainer, with_gossip
from framework_runs import (
    ACCELERATE,
    COUNT,
    FEW_BYTES,
    FRAMEWORKS,
    HF,
    LIGHTNING,
    SAMPLES,
    Job,
    Module,
    Net,
    close,
    forget_accelerators,
    names_in,
    on_all_ranks,
    plain,
    same,
    training_arguments,
    weights,
    world,
)
from launching import ROOT

TOKENS = [
    {"input_ids": row, "labels": row.index_fill(0, torch.tensor(0), -100)}  # so the first is never counted
    for row in torch.randint(2, 16, [32, 6], generator=torch.Generator().manual_seed(0))
]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def gpt():
    torch.manual_seed(0)
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, **quiet)
    return transformers.GPT2LMHeadModel(config)


# In every framework


def matches_a_plain_loop(framework, out):
    """With traffic, accumulation and clipping; in training, evaluation, checkpoints and logs."""
    job, model = Job(out, {"traffic": 0.1}, epochs=2, saves=True, log_every=2), Net(seed=world.rank)
    result = framework.run(job, model)
    gossip, after = plain(job, reference := Net(), model.batches)

    per_epoch = len(model.batches) // job.epochs
    numbers = torch.cat([batch["number"] for batch in model.batches[:per_epoch]]).tolist()
    assert sorted(n for each in world.group.allgather(numbers) for n in each) == list(range(COUNT))
    close(on_all_ranks(model), weights(reference))
    assert (result.gossip.steps, result.gossip.bytes_sent) == (gossip.steps, gossip.bytes_sent)
    for step in range(per_epoch // 2, gossip.steps + 1, per_epoch // 2):
        close(model.evaluated[step], after[step][0])
        close(framework.saved_weights(framework.checkpoint(out, step)), after[step][0])
    assert list(result.logs) == list(range(2, gossip.steps + 1, 2))
    for step, row in result.logs.items():
        assert row["disagreement"] == pytest.approx(after[step][1]["disagreement"], rel=1e-3)
        requests = row["bytes_sent"] - after[step][1]["bytes_sent"]  # to stop, save and so on
        asks = world.size > 1 and framework is not ACCELERATE
        assert asks * step <= requests <= asks * 5 * step
        if framework is not HF:  # which gives these only to TensorBoard and its like
            assert [row[f"steps/rank_{rank}"] for rank in range(world.size)] == [step] * world.size
    assert world.size == 1 or (gossip.bytes_sent and any(row["disagreement"] for row in result.logs.values()))


def matches_in_bf16_with_a_rule_that_needs_the_loss(framework, out):
    framework.run(job := Job(out, {"algorithm": "leader"}, epochs=2, precision="bf16"), model := Net())
    plain(job, reference := Net(), model.batches, torch.bfloat16)
    close(on_all_ranks(model), weights(reference))


def matches_when_one_rank_skips_a_step(framework, out):
    job, model, reference = Job(out, clip=0, precision="scaled"), Net(), Net()
    model.factor = reference.factor = lambda batch: torch.inf if (world.rank, batch) == (1, 3) else 1.0
    framework.run(job, model)
    plain(job, reference, model.batches, torch.float16 if framework is LIGHTNING else None)
    close(on_all_ranks(model), weights(reference))


def no_ordinary_step_waits(framework, out, data=SAMPLES, **more):
    """Rank 1 stays in its second batch until rank 0 has reached its sixth, two steps later."""

    def factor(batch):
        if (world.rank, batch) == (0, 5):
            (out / "ahead").touch()
        deadline = time.monotonic() + 60
        while (world.rank, batch) == (1, 1) and not (out / "ahead").exists():
            assert time.monotonic() < deadline, "rank 0 is waiting"
            time.sleep(0.01)
        return 1.0

    model = Net()
    model.factor = factor
    assert framework.run(Job(out, {"budget": 0}, epochs=1, more=more), model, data).gossip.steps == 3
    return model


# In Trainer and Lightning, which own the loop


def all_stop_when_all_or_one_ask(framework, out):
    assert framework.run(Job(out, stops=lambda step: step == 2), Net()).gossip.steps == 2
    job = Job(out, epochs=9, stops=lambda step: (world.rank, step) == (1, 1))
    (steps,) = set(world.group.allgather(framework.run(job, model := Net()).gossip.steps))
    assert 1 <= steps <= 17
    on_all_ranks(model)


def training_goes_on_from_what_validation_leaves(framework, out):
    """A callback shows its EMA to validation, then puts the weights back and counts in a buffer."""
    job, model, kept = Job(out, {"budget": 0.5}, epochs=2, saves=True), Net(), []
    model.register_buffer("validations", torch.zeros(()))
    slow = [each.detach().clone() for each in model.parameters()]

    def update(*_):
        for average, each in zip(slow, model.parameters(), strict=True):
            average.lerp_(each.detach(), 0.5)

    def swap_in(*_):
        kept[:] = [each.detach().clone() for each in model.parameters()]
        for average, each in zip(slow, model.parameters(), strict=True):
            each.data.copy_(average)

    def swap_out(*_):
        model.validations += 1
        for own, each in zip(kept, model.parameters(), strict=True):
            each.data.copy_(own)

    class Ema(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            update()

        def on_epoch_end(self, *_, **__):
            swap_in()

        def on_evaluate(self, *_, **__):
            swap_out()

    hooks = {"on_train_batch_end": lambda trainer, *_: trainer.fit_loop._should_accumulate() or update()}
    hooks |= {"on_validation_start": swap_in, "on_validation_end": swap_out}
    job.callbacks = [Ema() if framework is HF else callbacks.LambdaCallback(**hooks)]
    job.more = {} if framework is HF else {"num_sanity_val_steps": 0}
    framework.run(job, model)
    _, after = plain(job, reference := Net(), model.batches)
    averages = ema_of_means(after, parameters(Net().state_dict()))
    close(on_all_ranks(model), weights(reference) | {"validations": torch.tensor(2.0)})
    for step in (3, 6):
        close(parameters(model.evaluated[step]), averages[step])
        close(
            parameters(framework.saved_weights(framework.checkpoint(out, step))), parameters(after[step][0])
        )


def parameters(weights):
    return {name: each for name, each in weights.items() if name.endswith(("weight", "bias"))}


def ema_of_means(after, start=None):
    """By step, with a decay of one half. Without `start`, it begins at the first mean."""
    averages = {0: start or parameters(after[1][0])}
    for step, (mean, _) in after.items():
        averages[step] = {name: (each + mean[name]) / 2 for name, each in averages[step - 1].items()}
    return averages


# Trainer


def trainer_shards_a_stream_without_waiting(out):
    model = no_ordinary_step_waits(HF, out, Stream(SAMPLES), max_steps=3)
    numbers = world.group.allgather([n for batch in model.batches for n in batch["number"].tolist()])
    assert sorted(numbers[0] + numbers[1]) == list(range(COUNT))


def trainer_evaluates_each_row_of_an_uneven_stream_once(out):
    (model := gpt()).config.keys_to_ignore_at_inference = ["past_key_values"]
    trainer = GossipTrainer(
        model, training_arguments(out), compute_metrics=lambda given: {"rows": len(given.label_ids)}
    )
    assert trainer.evaluate(Stream(TOKENS[:21]))["eval_rows"] == 21
    tokens = torch.stack([each["input_ids"] for each in TOKENS[:21]])
    close(torch.tensor(trainer.predict(Stream(TOKENS[:21])).predictions), model(tokens).logits)


def trainer_stops_all_when_one_asks_within_an_accumulation(out):
    class Stops(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop |= (world.rank, state.global_step) == (1, 1)

    arguments = training_arguments(out, max_steps=6, gradient_accumulation_steps=2, logging_steps=3)
    trainer = GossipTrainer(model := Net(), arguments, train_dataset=SAMPLES, gossip={"timeout": 30})
    trainer.add_callback(Stops())
    trainer.train()
    assert (trainer.gossip.steps, len(model.batches)) == (3, 6)


def trainer_stops_early_ends_with_the_best_and_goes_on_from_it(out):
    """Each rank has a disk of its own, and rank 0's loses the best checkpoint."""

    class Watches(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            starts.append(weights(model))

        def on_save(self, args, state, control, **_):
            if (world.rank, state.global_step) == (0, 6):
                shutil.rmtree(own / "checkpoint-2")

    best = {"load_best_model_at_end": True, "save_strategy": "steps", "eval_strategy": "steps"}
    own, starts = out / str(world.rank), []
    arguments = training_arguments(own, max_steps=50, eval_steps=2, save_steps=2, save_total_limit=1, **best)
    arguments.greater_is_better = True  # so that the first evaluation stays the best
    trainer = GossipTrainer(
        model := gpt(),
        arguments,
        train_dataset=TOKENS,
        eval_dataset=TOKENS[:8],
        callbacks=[transformers.EarlyStoppingCallback(2), Watches()],
        gossip=FEW_BYTES,
    )
    trainer.train()
    assert trainer.state.global_step == 6
    assert names_in(out / "1") == ["checkpoint-2"]
    same(on_all_ranks(model), best := weights(type(model).from_pretrained(out / "1/checkpoint-2")))

    arguments.max_steps, arguments.save_strategy, arguments.eval_strategy = 3, "no", "no"
    trainer.remove_callback(transformers.EarlyStoppingCallback)
    trainer.train()
    assert trainer.gossip.steps == 3
    same(starts[6], best)
    torch.testing.assert_close(on_all_ranks(model), best, rtol=0, atol=20 * arguments.learning_rate)
    if world.rank == 0:  # after training, this needs no other rank
        trainer.save_model(out / "saved")
        same(weights(type(model).from_pretrained(out / "saved")), weights(model))


def trainer_evaluates_and_ends_with_one_model_of_a_schedule_free_optimizer(out):
    class ScheduleFree(torch.optim.Optimizer):
        """It steps z, and trains halfway between z and x, the average of z over time. It evaluates at x."""

        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.parameters, self.training = self.param_groups[0]["params"], True

        def step(self, closure=None):
            for y in self.parameters:
                z = self.state[y].setdefault("z", y.data.clone())
                x = (2 * y.data - z).lerp(z.sub_(0.1 * y.grad), 0.3)
                y.data.copy_((x + z) / 2)

        def train(self, training=True):
            for each in self.parameters if training != self.training else ():
                each.data.lerp_(self.state[each]["z"], 0.5 if training else -1)
            self.training = training

        def eval(self):
            self.train(False)

    job, model, reference = Job(out, {"budget": 0.5}, epochs=1, saves=True), Net(), Net()
    job.optimizers = lambda model: (
        optimizer := ScheduleFree(model.parameters()),
        torch.optim.lr_scheduler.ConstantLR(optimizer),
    )
    HF.run(job, model)
    optimizers = job.optimizers(reference)
    job.optimizers = lambda _: optimizers
    plain(job, reference, model.batches)
    optimizers[0].eval()
    close(model.evaluated[3], weights(reference))
    close(on_all_ranks(model), weights(reference))


def trainer_sends_only_the_adapters(out):
    import peft

    def run(folder, resume=None, dtype=torch.float32):
        model = peft.get_peft_model(gpt(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
        model.to(dtype)
        arguments = training_arguments(
            folder, max_steps=4, save_strategy="steps", save_steps=2, learning_rate=0.1
        )
        (trainer := GossipTrainer(model, arguments, train_dataset=TOKENS)).train(resume)
        return trainer.gossip.bytes_sent, on_all_ranks(model)

    sent, ended = run(out)
    assert sent == 4 * 4 * (8 * 2 + 2 * 24)
    assert torch.load(out / "checkpoint-2/gossip-rank1-of-2.pt")["rest"] == {}
    same(run(out / "again", str(out / "checkpoint-2"))[1], ended)
    _, ended = run(half := out / "half", dtype=torch.bfloat16)
    same(run(out / "half again", str(half / "checkpoint-2"), torch.bfloat16)[1], ended)


def trainer_matches_on_a_language_model_through_a_subclass(out):
    """The subclass gathers in each batch, as TRL's do. A callback predicts and saves in mid-training."""
    batches, predicted = [], []

    class Gathers(transformers.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                batches.append(dict(inputs))
                assert len(self.accelerator.gather_for_metrics(torch.ones(1))) == 1
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Predicts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                predicted.append(torch.tensor(trainer.predict(TOKENS).predictions))
                trainer.save_model(out / "saved")

    job, model, reference = Job(out, {"budget": 0.5}), gpt(), gpt()
    arguments = training_arguments(
        out,
        transformers.Seq2SeqTrainingArguments,
        max_steps=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
    )
    model.config.keys_to_ignore_at_inference = ["past_key_values"]
    trainer = with_gossip(Gathers)(
        model,
        arguments,
        train_dataset=TOKENS,
        optimizers=job.optimizers(model),
        callbacks=[Predicts()],
        gossip=job.gossip,
    )
    trainer.train()
    _, after = plain(job, reference, batches)
    # Adam makes a full step of the rounding error in a gradient that should be zero, as the keys' bias has.
    tokens = torch.stack([each["input_ids"] for each in TOKENS])
    near = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
    near(model(tokens).logits, reference(tokens).logits)
    reference.load_state_dict(after[3][0])
    near(predicted[0], reference(tokens).logits)
    near(type(model).from_pretrained(out / "saved")(tokens).logits, predicted[0])


# Lightning


def lightning_stops_all_when_one_module_asks(out):
    def asks(self, *_):
        self.trainer.should_stop |= world.rank == 1

    # An epoch has three steps, and the ranks meet at its end.
    hooks = {"on_train_start": 0, "on_train_epoch_start": 0, "on_train_batch_end": 3, "on_train_epoch_end": 3}
    for hook, steps in hooks.items():
        job = Job(out, {"timeout": 30}, epochs=9)
        result = LIGHTNING.run(job, model := Net(), module=type("Asks", (Module,), {hook: asks}))
        assert result.gossip.steps == steps, hook
        on_all_ranks(model)


def lightning_gossips_once_an_update_however_it_is_made(out):
    class Manual(Module):
        def __init__(self, *args):
            super().__init__(*args)
            self.automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.net(**batch)["loss"])

        def configure_optimizers(self):
            parts = self.net.layers[:2], self.net.layers[2:]
            return [torch.optim.SGD(part.parameters(), 0.1) for part in parts]

        def update(self, *_):
            for optimizer in self.optimizers(use_pl_optimizer=False):
                optimizer.step()

    class Toggles(Manual):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                super().training_step(batch)
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    class InAnotherHook(Manual):
        on_train_batch_end = Manual.update

    class ByHand(Manual):
        def training_step(self, batch):
            super().training_step(batch)
            for each in self.parameters():
                each.data -= 0.1 * each.grad

    class Accumulates(Manual):
        def training_step(self, batch, index):
            self.manual_backward(self.net(**batch)["loss"])
            if index % 3 == 2:
                if (world.rank, index) != (1, 2):  # as a gradient scaler of its own would skip it
                    torch.optim.SGD(self.parameters(), 0.1).step()
                self.zero_grad()

    class Bypasses(Module):
        def optimizer_step(self, epoch, index, optimizer, closure):
            closure()
            optimizer.optimizer.step()

    job = Job(out, {"timeout": 30}, epochs=1, clip=0, more={"accumulate_grad_batches": 1})
    for module, steps in {Toggles: 6, InAnotherHook: 6, ByHand: 6, Accumulates: 2, Bypasses: 6}.items():
        gossip = LIGHTNING.run(job, model := Net(), module=module).gossip
        assert gossip.steps == steps, module
        assert gossip.bytes_sent == steps * 4 * sum(each.numel() for each in model.parameters()), module


def lightning_weight_averaging_gives_the_average_of_the_means(out):
    ema = callbacks.WeightAveraging(use_buffers=False, avg_fn=lambda old, new, _: (old + new) / 2)
    saves = callbacks.ModelCheckpoint(out, "{step}", every_n_train_steps=2, save_top_k=-1)
    job = Job(out, {"budget": 0.5}, epochs=3, callbacks=[ema, saves], more={"limit_val_batches": 1})
    LIGHTNING.run(job, model := Net())
    averages = ema_of_means(plain(job, Net(), model.batches)[1])
    close(parameters(on_all_ranks(model)), averages[9])
    close(parameters(model.evaluated[3]), averages[3])
    close(parameters(LIGHTNING.saved_weights(out / "step=2.ckpt")), averages[2])

    job = Job(out, job.gossip, epochs=3, callbacks=[callbacks.StochasticWeightAveraging(0.02, 3)])
    model, reference = Net(), Net()
    model.layers[1] = reference.layers[1] = nn.Identity()  # or it adds an epoch for the batch statistics
    LIGHTNING.run(job, model)  # it keeps the weights that the last epoch starts with
    close(on_all_ranks(model), plain(job, reference, model.batches)[1][6][0])


def lightning_ends_all_ranks_in_one_step_after_a_sigterm_to_one(out):
    model = Net()
    model.factor = lambda batch: (
        ((world.rank, batch) == (1, 2) and os.kill(os.getpid(), signal.SIGTERM)) or 1.0
    )
    with pytest.raises(SIGTERMException):
        LIGHTNING.run(Job(out), model)
    assert world.group.allgather(len(model.batches)) == [6, 6]


# The rest


def accelerate_gathers_each_row_of_a_stream_once(out):
    class Shared(Stream):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(self.rows.split(18)[worker.id] if worker else self.rows)

    forget_accelerators()
    accelerator, net = Accelerator(), Net()
    prepare(accelerator, net, torch.optim.SGD(net.parameters()))
    for rows, workers in [(1, 0), (9, 0), (16, 0), (21, 2)]:
        loader = DataLoader(
            Shared(torch.arange(rows)), 4, num_workers=workers, persistent_workers=workers > 0
        )
        loader = accelerator.prepare(loader)
        for _ in range(2):
            seen = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
            assert sorted(seen.tolist()) == list(range(rows))


def accelerate_gossips_once_a_round_of_any_optimizers(out):
    """First a GAN, whose generator's graph outlives the critic's step. Then optimizers that are made anew."""

    def networks():
        torch.manual_seed(0)
        both = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2))
        return *both, *(torch.optim.Adam(each.parameters(), 0.1) for each in both)

    def train(generator, critic, generating, judging, prepared, gossip_step):
        torch.manual_seed(world.rank)
        for step in range(6):
            if step in (2, 4):
                generating = torch.optim.SGD(generator.parameters(), 0.1)
                generating = prepared(generating) if step == 2 else generating
            fake = generator(torch.randn(3, 4))
            for optimizer, sign, given in ((judging, 1, fake.detach()), (generating, -1, fake)):
                optimizer.zero_grad()
                (sign * critic(given).square().mean()).backward()
                optimizer.step()
            gossip_step()
        return weights(nn.ModuleList([generator, critic]))

    forget_accelerators()
    *objects, gossip = prepare(accelerator := Accelerator(), *networks(), budget=0.5)
    trained = train(*objects, accelerator.prepare, lambda: None)
    reference = decentsgd.Gossip(nn.ModuleList((objects := networks())[:2]), budget=0.5)
    same(trained, train(*objects, lambda optimizer: optimizer, reference.step))
    assert (gossip.steps, gossip.bytes_sent) == (6, reference.bytes_sent)


def refuses_by_name(out):
    def trainer(gossip=None, **changed):
        arguments = training_arguments(out)
        vars(arguments).update(changed)  # TrainingArguments itself would ask for the packages
        GossipTrainer(Net(), arguments, train_dataset=SAMPLES, gossip=gossip).train()

    def prepared(*objects, **more):
        prepare(accelerator := Accelerator(**more), *objects)
        return accelerator

    def fit(**more):
        LIGHTNING.run(Job(out, more=more), Net())

    net, synced = Net(), nn.SyncBatchNorm(2)
    sgd = torch.optim.SGD(net.parameters())
    cases = {
        "deepspeed cannot": lambda: trainer(deepspeed="config.json"),
        "fsdp cannot": lambda: trainer(fsdp=True),
        "auto_find_batch_size cannot": lambda: trainer(auto_find_batch_size=True),
        "include_num_input_tokens_seen cannot": lambda: trainer(include_num_input_tokens_seen="all"),
        "'trafic' is not an option.* traffic": lambda: trainer({"trafic": 0.1}),
        "must be a dict": lambda: trainer(0.01),
        "traffic must be": lambda: trainer({"traffic": 7}),
        "a subclass of Trainer": lambda: with_gossip(dict),
        "survive cannot": lambda: GossipStrategy(survive=True),
        "'optimizer' is not an option": lambda: GossipStrategy(optimizer=sgd),
        "sync_batchnorm cannot": lambda: fit(sync_batchnorm=True),
        "ask for 3 ranks": lambda: fit(devices=3),
        "was given no model": lambda: prepared(sgd),
        "an optimizer of another model": lambda: prepared(
            own := Net(), torch.optim.SGD(own.parameters())
        ).prepare(net, sgd),
        "SyncBatchNorm": lambda: prepared(synced, torch.optim.SGD(synced.parameters())),
        "dispatch_batches": lambda: prepared(
            net, sgd, dataloader_config=DataLoaderConfiguration(dispatch_batches=True)
        ),
        "even_batches": lambda: prepared(
            net, sgd, dataloader_config=DataLoaderConfiguration(even_batches=False)
        ),
        "group must hold all": lambda: trainer({"group": world.group.split(world.rank, 0)}),
    }
    for message, case in cases.items():
        with pytest.raises(InputError, match=message):
            case()
    with pytest.warns(UserWarning, match="ignores ddp_bucket_cap_mb"):
        trainer(ddp_bucket_cap_mb=5)


def the_example_learns(framework, out):
    """To a small share of the loss that guessing has."""
    (name,) = (name for name, each in FRAMEWORKS.items() if each is framework)
    sys.argv[1:] = [str(out)]
    forget_accelerators()
    script = runpy.run_path(str(ROOT / f"examples/with_{name.replace('transformers', 'trainer')}.py"))
    if framework is HF:
        assert script["trainer"].state.log_history[-1]["eval_loss"] < 1
        assert "model.safetensors" in names_in(out)
    elif framework is LIGHTNING:
        assert script["trainer"].callback_metrics["val_loss"] < 0.2
    else:
        assert nn.functional.mse_loss(script["model"](script["x"]), script["y"]) < 0.2


def trainer_gives_tensorboard_each_ranks_stats(out):
    board = TensorBoardCallback(SummaryWriter(str(out / f"board{world.rank}")))
    result = HF.run(Job(out, {}, log_every=2, callbacks=[board]), Net())
    assert not any("/" in name for row in result.logs.values() for name in row)
    if world.rank == 0:
        logged = EventAccumulator(str(out / "board0")).Reload().Scalars("train/steps/rank_1")
        assert [(each.step, each.value) for each in logged] == [(step, step) for step in result.logs]


def meets_on_loopback(out):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()  # the MPI library's sockets, and the rendezvous
    training_arguments(out)
    rendezvous = {each for each in before if each.port == int(os.environ["MASTER_PORT"])}
    assert len(rendezvous) == (world.rank == 0)
    assert {each.ip for each in rendezvous | listening() - before} == {"127.0.0.1"}
    assert world.comm is not None and decentsgd.init().comm is not None  # gossip still travels over MPI


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()  # accelerate collects garbage at each run, which would go through all that was imported
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    checks = vars(framework_checkpoints) | globals()
    root, *names = sys.argv[1:]
    for name in names:
        *framework, check = name.split("-")
        (folder := Path(root, name)).mkdir(parents=True, exist_ok=True)
        checks[check](*(FRAMEWORKS[each] for each in framework), folder)
        world.group.barrier()
        if world.rank == 0:
            print(f"\npassed {name}", flush=True)
