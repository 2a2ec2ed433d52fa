"""A GPT in nanoGPT's style, with Muon and AdamW, on machines that come and go. It needs torch 2.9 or later.

Start a meeting point, and then the same command on every machine, each with an --out of its own:

    python -m decentsgd.meet 127.0.0.1:29400
    python examples/nanogpt.py --meet 127.0.0.1:29400 --data data/shakespeare_char --vocab 65 --out runs/a

Kill a machine, and the others go on. Start it again, and it catches up. If all have stopped, they go
on from the newest checkpoint. --data holds train.bin and val.bin, as nanoGPT's prepare.py writes them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import decentsgd


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend, self.project = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.expand, self.contract = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heard = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(heard.transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(norm(x))))


class GPT(nn.Module):
    def __init__(self, vocab: int, context: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, vocab, False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(norm(self.blocks(x)))


def norm(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:])


def main(args: argparse.Namespace) -> None:
    world = decentsgd.init(meet=args.meet, min_ranks=args.min_ranks)
    model = GPT(args.vocab, args.context, args.layers, args.width, args.heads).to(world.device)

    def loss_on(split: str, seed: list[int]) -> torch.Tensor:
        data = np.memmap(args.data / f"{split}.bin", np.uint16, "r")
        starts = np.random.default_rng(seed).integers(len(data) - args.context, size=(args.batch_size, 1))
        batch = torch.from_numpy(data[starts + np.arange(args.context + 1)].astype(np.int64)).to(world.device)
        with torch.autocast(world.device.type, torch.bfloat16, enabled=world.device.type == "cuda"):
            return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    @torch.no_grad()
    def validation_loss() -> float:
        return sum(loss_on("val", [number]).item() for number in range(10)) / 10

    def warm_up_hold_decay(step: int) -> float:
        return max(0, min((step + 1) / args.warmup, 1, (args.steps - step) / (0.2 * args.steps)))

    tables = [model.tokens.weight, model.positions.weight, model.head.weight]
    optimizers = {
        "muon": torch.optim.Muon(model.blocks.parameters(), args.lr, adjust_lr_fn="match_rms_adamw"),
        "adamw": torch.optim.AdamW(tables, args.lr, betas=(0.9, 0.95), weight_decay=0),
    }
    schedulers = {k: torch.optim.lr_scheduler.LambdaLR(o, warm_up_hold_decay) for k, o in optimizers.items()}
    print(f"validation loss {validation_loss():.4f} untrained", flush=True)  # bad data fails before it joins

    # This waits until the model, the optimizers and the schedulers are those of the job.
    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint = args.out / "checkpoint.pt"
    gossip = decentsgd.Gossip(
        model,
        optimizer=list(optimizers.values()),
        traffic=args.traffic,
        overlap=True,
        carry=schedulers,
        saved=torch.load(checkpoint, map_location="cpu") if checkpoint.exists() else None,
    )
    print(f"starting at step {gossip.steps}", flush=True)

    def save() -> None:
        torch.save(gossip.state_dict(), partial := checkpoint.with_suffix(".partial"))
        partial.replace(checkpoint)

    try:
        while gossip.steps < args.steps:  # not a range, since a machine that was cut off jumps forward
            index, count = gossip.shard
            loss_on("train", [gossip.steps, index]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for name, optimizer in optimizers.items():
                optimizer.step()
                optimizer.zero_grad()
                schedulers[name].step()
            gossip.step()
            if gossip.steps % args.save_every == 0:
                save()
                loss = validation_loss()
                print(f"step {gossip.steps}: validation loss {loss:.4f}, machines: {count}", flush=True)
    except decentsgd.Left:  # after SIGTERM
        save()
        raise

    gossip.average()
    save()
    torch.save(model.state_dict(), args.out / "model.pt")
    print(f"done: validation loss {validation_loss():.4f}, {gossip.bytes_sent / 1e6:.1f} MB sent")
    gossip.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--meet", required=True, metavar="HOST:PORT")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--out", required=True, type=Path)
    defaults = {"vocab": 50_304, "context": 64, "layers": 2, "width": 128, "heads": 4, "batch-size": 8}
    defaults |= {"steps": 1000, "warmup": 20, "save-every": 100, "min-ranks": 2}
    for name, default in {**defaults, "lr": 0.005, "traffic": 0.01}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    main(parser.parse_args())
