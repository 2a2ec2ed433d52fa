"""Checks of the integrations, many to a launch: `framework_checks.py FOLDER NAME...` on each rank."""

import logging
import os
import runpy
import shutil
import signal
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

import decentsgd
from decentsgd import InputError
from decentsgd.algorithms import Outer
from decentsgd.integrations.accelerate import prepare
from decentsgd.integrations.lightning import GossipStrategy
from decentsgd.integrations.transformers import GossipTrainer, with_gossip
from framework_runs import (
    COUNT,
    FRAMEWORKS,
    SAMPLES,
    Job,
    Module,
    Net,
    forget_accelerators,
    plain,
    training_arguments,
    weights,
)
from launching import ROOT

FIXTURES = ROOT / "tests/fixtures/frameworks-v1"
HF, LIGHTNING = FRAMEWORKS["transformers"], FRAMEWORKS["lightning"]
TOKENS = [
    {"input_ids": row, "labels": row.index_fill(0, torch.tensor(0), -100)}  # so the first is never counted
    for row in torch.randint(2, 16, [32, 6], generator=torch.Generator().manual_seed(0))
]

close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)
same = partial(torch.testing.assert_close, rtol=0, atol=0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def on_all_ranks(model):
    first, *others = world.group.allgather(weights(model))
    for other in others:
        same(other, first)
    return first


def names_in(folder, pattern="*"):
    world.group.barrier()
    return sorted(path.name for path in folder.glob(pattern))


def gpt():
    torch.manual_seed(0)
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, **quiet)
    return transformers.GPT2LMHeadModel(config)


# In every framework


def matches_a_plain_loop(framework, out):
    """With traffic, accumulation and clipping; in training, evaluation, checkpoints and logs."""
    job, model = Job(out, {"traffic": 0.1}, saves=True, log_every=2), Net(seed=world.rank)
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
        assert {name: row[name] for name in after[step][1]} == pytest.approx(after[step][1], rel=1e-3)
    assert world.size == 1 or min(after[gossip.steps][1].values()) > 0


def matches_in_bf16_with_overlap(framework, out):
    framework.run(job := Job(out, precision="bf16"), model := Net())
    plain(job, reference := Net(), model.batches, torch.bfloat16)
    close(on_all_ranks(model), weights(reference))


def matches_with_a_rule_that_needs_the_loss(framework, out):
    framework.run(job := Job(out, {"algorithm": "leader"}), model := Net())
    plain(job, reference := Net(), model.batches)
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


def resumes_exactly(framework, out):
    """With dropout, something in flight, and a scaler that differs between the ranks."""
    job, model = Job(out / "straight", clip=0, precision="scaled", saves=True), Net(dropout=0.2)
    model.factor = lambda batch: torch.inf if (world.rank, batch) == (1, 3) else 1.0
    straight = framework.run(job, model)
    again = replace(job, out=out / "again", resume=framework.checkpoint(job.out, 6))
    resumed = framework.run(again, other := Net(seed=1, dropout=0.2))
    assert len(other.batches) == len(model.batches) // 2
    same(weights(other), weights(model))
    assert (resumed.gossip.steps, resumed.gossip.bytes_sent) == (12, straight.gossip.bytes_sent)
    name = f"**/*gossip-rank{world.rank}-of-2.pt"
    last = [[p for p in each.out.glob(name) if "12" in str(p.relative_to(out))] for each in (job, again)]
    (one,), (another,) = ([torch.load(path)["parts"] for path in paths] for paths in last)
    scaler = "precision" if framework is LIGHTNING else "scaler"
    assert one[scaler] == another[scaler] and one[scaler]["scale"] == 64 / (1 + world.rank)


def says_what_a_checkpoint_lacks(framework, out):
    framework.run(job := Job(out, epochs=1, saves=True), Net())
    again = replace(job, out=out / "again", epochs=2, resume=framework.checkpoint(out, 3))
    (own,) = out.glob(f"**/*gossip-rank{world.rank}-of-2.pt")
    if world.rank == 1:
        own.write_bytes(own.read_bytes()[:999])
    with pytest.raises(InputError, match=r"rank1-of-2\.pt is damaged"):
        framework.run(again, Net())
    if world.rank == 1:
        own.unlink()
    world.group.barrier()
    with pytest.raises(InputError, match=r"rank 1 cannot go on without .*rank1-of-2\.pt"):
        framework.run(again, Net())
    own.unlink(missing_ok=True)  # now it is a checkpoint like DDP's
    world.group.barrier()
    assert starts_from_the_saved_mean(framework, again, Net(seed=1)) == 0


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


# In Trainer and Lightning, which own the loop


def all_stop_when_all_ask(framework, out):
    result = framework.run(Job(out, stops=lambda step: step == 5), model := Net())
    assert result.gossip.steps == 5
    on_all_ranks(model)


def all_stop_when_one_asks(framework, out):
    job = Job(out, epochs=9, stops=lambda step: (world.rank, step) == (1, 1))
    (steps,) = set(world.group.allgather(framework.run(job, model := Net()).gossip.steps))
    assert 1 <= steps <= 17
    on_all_ranks(model)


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


def trainer_resumes_within_an_epoch_from_the_newest_whole_checkpoint(out):
    job = Job(out, more={"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2})
    HF.run(job, model := Net(dropout=0.2))
    assert names_in(out) == ["checkpoint-12", "checkpoint-8"]
    world.group.barrier()
    if world.rank == 0:
        (out / "checkpoint-12/trainer_state.json").unlink()
    world.group.barrier()
    HF.run(replace(job, resume=True), other := Net(seed=1, dropout=0.2))
    assert len(other.batches) == 8
    same(weights(other), weights(model))


def trainer_stops_early_and_ends_with_the_best_from_one_disk(out):
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "eval_strategy": "steps"}
    own = out / str(world.rank)
    arguments = training_arguments(own, max_steps=50, eval_steps=2, save_steps=2, **best)
    arguments.greater_is_better = True  # so that the first evaluation stays the best
    trainer = GossipTrainer(
        model := gpt(),
        arguments,
        train_dataset=TOKENS,
        eval_dataset=TOKENS,
        callbacks=[transformers.EarlyStoppingCallback(2)],
        gossip={"overlap": True},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert any("save_on_each_node" in str(each.message) for each in caught) == (world.rank == 1)
    assert trainer.state.global_step == 6
    same(on_all_ranks(model), weights(type(model).from_pretrained(out / "0/checkpoint-2")))
    with pytest.raises(InputError, match="save_on_each_node"):
        trainer.train(resume_from_checkpoint=True)


def trainer_trains_twice(out):
    trainer = HF.run(Job(out, epochs=1), model := Net()).trainer
    first = trainer.gossip
    trainer.train()
    assert trainer.gossip is not first and trainer.gossip.steps == 3
    on_all_ranks(model)
    if world.rank == 0:  # after training, this needs no other rank
        trainer.save_model()
        same(HF.saved_weights(out), weights(model))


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


def lightning_stops_early_and_keeps_the_best_though_the_ranks_metrics_differ(out):
    best = callbacks.ModelCheckpoint(out, "{val_loss:.5f}", "val_loss", save_last="link")
    early = callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)
    job = Job(out, epochs=9, more={"callbacks": [best, early], "limit_val_batches": 2})
    result = LIGHTNING.run(job, model := Net())
    assert result.gossip.steps == 9
    on_all_ranks(model)
    name = world.group.bcast(Path(best.best_model_path).name)
    assert names_in(out) == ["last.ckpt", name, *(f"{name}.gossip-rank{rank}-of-2.pt" for rank in (0, 1))]
    LIGHTNING.run(Job(out, epochs=4, resume=out / "last.ckpt"), resumed := Net(seed=1))
    LIGHTNING.run(Job(out, epochs=4), straight := Net())
    same(weights(resumed), weights(straight))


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


def lightning_resumes_exactly_from_an_epochs_end_without_validation(out):
    def run(folder, model, resume=None):
        saves = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
        LIGHTNING.run(Job(folder, resume=resume, more={"callbacks": [saves]}), model)
        return weights(model)

    straight = run(out, Net(dropout=0.2))
    same(run(out / "again", Net(seed=1, dropout=0.2), out / "step=6.ckpt"), straight)


def lightning_resumes_from_disks_that_are_not_shared(out):
    own = out / str(world.rank)
    saves = callbacks.LambdaCallback(
        on_validation_end=lambda trainer, _: (
            trainer.global_step == 6 and trainer.save_checkpoint(own / "a.ckpt")
        )
    )
    LIGHTNING.run(Job(own, more={"callbacks": [saves], "limit_val_batches": 1}), model := Net())
    assert names_in(own) == ["a.ckpt", f"a.ckpt.gossip-rank{world.rank}-of-2.pt"]
    LIGHTNING.run(Job(own, resume=own / "a.ckpt", more={"limit_val_batches": 1}), other := Net(seed=1))
    same(weights(other), weights(model))


def lightning_gossips_once_a_batch_under_manual_optimization(out):
    class Manual(Module):
        def __init__(self, *args):
            super().__init__(*args)
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(self.net(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [
                torch.optim.SGD(part.parameters(), 0.1) for part in (self.net.layers[:2], self.net.layers[2:])
            ]

    class Unwrapped(Manual):
        def optimizers(self):
            return super().optimizers(use_pl_optimizer=False)

    job = Job(out, {}, epochs=1, clip=0, more={"accumulate_grad_batches": 1})
    for module in (Manual, Unwrapped):
        gossip = LIGHTNING.run(job, model := Net(), module=module).gossip
        assert gossip.steps == 6
        assert gossip.bytes_sent == 6 * 4 * sum(each.numel() for each in model.parameters())
        on_all_ranks(model)


def lightning_resumes_exactly_after_unfreezing(out):
    def run(folder, resume=None):
        first = (model := Net()).layers[0].requires_grad_(False)
        thaws = callbacks.LambdaCallback(
            on_train_batch_start=lambda trainer, *_: first.requires_grad_(trainer.global_step >= 2)
        )
        LIGHTNING.run(Job(folder, epochs=2, saves=True, resume=resume, more={"callbacks": [thaws]}), model)
        return weights(model)

    straight = run(out)
    same(run(out / "again", out / "step=3.ckpt"), straight)


def lightning_ends_all_ranks_in_one_step_after_a_sigterm_to_one(out):
    model = Net()
    model.factor = lambda batch: (
        ((world.rank, batch) == (1, 2) and os.kill(os.getpid(), signal.SIGTERM)) or 1.0
    )
    with pytest.raises(SIGTERMException):
        LIGHTNING.run(Job(out), model)
    assert world.group.allgather(len(model.batches)) == [6, 6]


# The rest


def accelerate_warns_of_a_padded_stream_and_its_way_out_works(out):
    forget_accelerators()
    accelerator, net = Accelerator(), Net()
    loader = partial(torch.utils.data.DataLoader, Stream(torch.arange(21)), 4)
    dealt = accelerator.prepare(loader())
    *_, padded, _ = prepare(accelerator, net, torch.optim.SGD(net.parameters()), loader())
    with pytest.warns(UserWarning, match="cannot drop the rows"):
        assert sum(len(accelerator.gather_for_metrics(batch)) for batch in padded) == 24
    with warnings.catch_warnings(action="error"):
        same(torch.cat([accelerator.gather_for_metrics(batch) for batch in dealt]), torch.arange(21))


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
    sgd, free = torch.optim.SGD(net.parameters()), torch.optim.SGD(net.parameters())
    free.eval = lambda: None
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
        "StochasticWeightAveraging cannot": lambda: fit(callbacks=[callbacks.StochasticWeightAveraging(0.1)]),
        "ask for 3 ranks": lambda: fit(devices=3),
        "one model and one optimizer, not 1 and 0": lambda: prepared(net),
        "a second optimizer": lambda: prepared(own := Net(), torch.optim.SGD(own.parameters())).prepare(
            net, sgd
        ),
        "SyncBatchNorm": lambda: prepared(synced, torch.optim.SGD(synced.parameters())),
        "schedule-free": lambda: prepared(net, free),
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


def meets_on_loopback(out):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()  # the MPI library's sockets, and the rendezvous
    training_arguments(out)
    rendezvous = {each for each in before if each.port == int(os.environ["MASTER_PORT"])}
    assert len(rendezvous) == (world.rank == 0)
    assert {each.ip for each in rendezvous | listening() - before} == {"127.0.0.1"}
    assert world.comm is not None and decentsgd.init().comm is not None  # gossip still travels over MPI


def store_fixtures(framework, out):
    """This wrote tests/fixtures/frameworks-v1. Never run it for a format that is there already."""
    job = replace(stored_job(out, framework), resume=None)
    framework.run(job, model := Net(width=4))
    if world.rank == 0:
        shutil.copytree(
            out,
            kept := FIXTURES / out.name.split("-")[0],
            ignore=shutil.ignore_patterns("*[-=]6*", "*args.bin"),
        )
        torch.save(weights(model), kept / "end.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    world = decentsgd.init()
    root, *names = sys.argv[1:]
    for name in names:
        *framework, check = name.split("-")
        (folder := Path(root, name)).mkdir(parents=True, exist_ok=True)
        globals()[check](*(FRAMEWORKS[each] for each in framework), folder)
        world.group.barrier()
        if world.rank == 0:
            print(f"\npassed {name}", flush=True)
