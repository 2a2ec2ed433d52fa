"""Fine-tuning distilgpt2: GossipTrainer beside Trainer with DDP, on the same batches.

    mpirun -np 2 python -m benchmarks.quality.finetune

Half the ranks read speeches and half Python code, so that they have something to tell each other. It prints
the held-out loss on both, and the bytes. The model is downloaded.
The defaults take about a quarter of an hour of CPU time.
"""

import argparse
import gc
import gzip
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import decentsgd
from benchmarks.common.reporting import table
from benchmarks.quality.trials import library_text
from decentsgd.integrations.transformers import GossipTrainer

Windows = list[dict[str, torch.Tensor]]
TEXTS = ["speeches", "library"]
_BYTES = 500_000  # of each text


@cache
def windows(model: str, text: str, length: int) -> tuple[Windows, Windows]:
    """Windows of tokens to train on, and the tenth of them that is held out."""
    if text == "speeches":
        raw = gzip.decompress((files("decentsgd.data") / "sample/state-of-the-union.txt.gz").read_bytes())
    else:
        raw = Path(library_text()).read_bytes()
    tokens = AutoTokenizer.from_pretrained(model)(
        raw[:_BYTES].decode(errors="ignore"), verbose=False
    ).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, length, length)]
    # In runs of 20 windows, so that few held-out ones continue a sentence that was trained on.
    train, held_out = (
        [row for k, row in enumerate(rows) if (k // 20 % 10 == 9) == out] for out in (False, True)
    )
    return train, held_out


def data_sets(given: argparse.Namespace) -> tuple[Windows, Windows]:
    """This rank's text, cut to the shortest one's length, and an even choice from what all texts hold out."""
    trains, rests = zip(*(windows(given.model, text, given.length) for text in given.texts), strict=True)
    each = given.held_out // len(rests)
    held_out = [row for rest in rests for row in rest[:: max(1, len(rest) // each)][:each]]
    return trains[decentsgd.init().rank % len(trains)][: min(map(len, trains))], held_out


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
    train, held_out = data_sets(given)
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
    settings = {f"traffic={traffic:g}": {"traffic": traffic, "overlap": True} for traffic in given.traffic}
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
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=TEXTS, help="dealt to the ranks in turn")
    parser.add_argument("--lr", type=float, default=5e-5, help="by default, Trainer's own")
    parser.add_argument("--seed", type=int, default=42)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
