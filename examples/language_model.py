"""Fine-tune a Hugging Face language model by gossip: AdamW, bf16 autocast, clipping and accumulation.

pip install transformers
mpirun -np 2 python examples/language_model.py --text README.md --out runs/language-model

Autocast is on by default only on a GPU: a CPU without bf16 instructions is many times slower with it.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import decentsgd

LENGTH, BATCH, ACCUMULATE = 64, 2, 2


def main(name: str, text: Path, out: Path, steps: int, lr: float, autocast: bool | None) -> None:
    world = decentsgd.init()
    autocast = world.device.type == "cuda" if autocast is None else autocast
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids)
    sequences = tokens.unfold(0, LENGTH, LENGTH).to(world.device)
    shard = sequences[world.rank :: world.size]

    model = AutoModelForCausalLM.from_pretrained(name).to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    gossip = decentsgd.Gossip(model, overlap=True, wire="bf16")

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=autocast):
            return model(input_ids=batch, labels=batch).loss

    def report(when: str) -> None:
        model.eval()
        if world.rank == 0:
            with torch.no_grad():
                print(f"loss on the text {when}: {loss_on(sequences[:8]):.3f}")

    report("before")
    torch.manual_seed(world.rank)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(ACCUMULATE):  # no no_sync(): nothing is sent until gossip.step()
            (loss_on(shard[torch.randint(len(shard), [BATCH])]) / ACCUMULATE).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        gossip.step()

    gossip.average()
    report("after")
    if world.rank == 0:
        model.save_pretrained(out)
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", dest="name", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction)
    main(**vars(parser.parse_args()))
