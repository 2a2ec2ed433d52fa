"""Fine-tuning distilgpt2 on the text sample: GossipTrainer beside Trainer with DDP, on the same batches.

    mpirun -np 2 python -m benchmarks.quality.finetune

It prints the share of DDP's gain in held-out loss that gossip reaches, and the bytes. The model is
downloaded. The defaults take about a quarter of an hour of CPU time.
"""

import argparse
import gc
import gzip
import tempfile
from importlib.resources import files
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import decentsgd
from benchmarks.common.reporting import table
from decentsgd.integrations.transformers import GossipTrainer

Windows = list[dict[str, torch.Tensor]]


def windows(given: argparse.Namespace) -> tuple[Windows, Windows]:
    """Windows of tokens to train on, and an even choice from the tenth of the text that is held out."""
    text = gzip.decompress((files("decentsgd.data") / "sample/state-of-the-union.txt.gz").read_bytes())
    tokens = AutoTokenizer.from_pretrained(given.model)(text.decode(), verbose=False).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, *[given.length] * 2)]
    # In runs of 20 windows, so that few held-out ones continue a sentence that was trained on.
    is_out = [
        k >= len(rows) * 9 // 10 if given.split == "end" else k // 20 % 10 == 9 for k in range(len(rows))
    ]
    train, rest = (
        [row for row, out in zip(rows, is_out, strict=True) if out == side] for side in (False, True)
    )
    return train, rest[:: max(1, len(rest) // given.held_out)][: given.held_out]


def trainer(given: argparse.Namespace, out: str, kind: type[Trainer], **more: Any) -> Trainer:
    arguments = TrainingArguments(
        out,
        max_steps=given.steps,
        learning_rate=given.lr,
        per_device_train_batch_size=given.batch,
        seed=given.seed,
        save_strategy="no",
        logging_steps=max(1, given.steps // 5),
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    train, held_out = windows(given)
    model = AutoModelForCausalLM.from_pretrained(given.model)
    if given.lora:
        torch.manual_seed(given.seed)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=given.lora, fan_in_fan_out=True))
    return kind(model, arguments, train_dataset=train, eval_dataset=held_out, **more)


def main(given: argparse.Namespace, out: str) -> None:
    world = decentsgd.init()
    if world.size < 2:
        raise SystemExit("start it on at least two ranks")
    # With a model of its own: once accelerate has prepared one for evaluation, it leaves DDP off.
    before = trainer(given, out, Trainer).evaluate()["eval_loss"]
    ddp = trainer(given, out, Trainer)
    ddp.train()
    assert isinstance(ddp.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    best = ddp.evaluate()["eval_loss"]
    ring = given.steps * 8 * (world.size - 1) / world.size * ddp.get_num_trainable_parameters()
    lines = [("no training", before, 0), ("Trainer with DDP", best, ring)]
    del ddp
    settings = {f"traffic={traffic:g}": {"traffic": traffic} for traffic in given.traffic}
    for name, options in (settings | {"the final average alone": {"budget": 0}}).items():
        gc.collect()
        ours = trainer(given, out, GossipTrainer, gossip=options)
        ours.train()
        sent = max(world.group.allgather(ours.gossip.bytes_sent))
        lines.append((f"GossipTrainer, {name}", ours.evaluate()["eval_loss"], sent))
        ours.gossip.close()
    if world.rank == 0:
        header = [
            "",
            "held-out loss",
            "share of DDP's gain",
            "MB a rank sent in steps",
            "share of DDP's bytes",
        ]
        cells = [
            (
                name,
                f"{loss:.4f}",
                f"{(before - loss) / (before - best):.1%}",
                f"{n / 1e6:,.0f}",
                f"{n / ring:.2%}",
            )
            for name, loss, n in lines
        ]
        print(table(header, cells), "\n\nDDP's bytes are those of a float32 ring all-reduce in every step.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--traffic", type=float, nargs="+", default=[0.01])
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2, help="windows a rank and step")
    parser.add_argument("--length", type=int, default=64, help="tokens a window")
    parser.add_argument("--held-out", type=int, default=128, help="windows")
    parser.add_argument(
        "--split",
        choices=["spread", "end"],
        default="spread",
        help="hold out passages from all over the text, or its end, which is of a later time than the rest",
    )
    parser.add_argument("--lr", type=float, default=5e-5, help="by default, Trainer's own")
    parser.add_argument("--seed", type=int, default=42)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
