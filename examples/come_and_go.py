"""A training loop for machines that come and go. Start a meeting point, then this on each machine.

    python -m decentsgd.meet 127.0.0.1:29400
    python examples/come_and_go.py 127.0.0.1:29400 runs/first
    python examples/come_and_go.py 127.0.0.1:29400 runs/second

Kill one and start it again, with or without its folder. If all are gone, the newest checkpoint goes on.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import decentsgd


def main(meet: str, out: Path, steps: int) -> None:
    world = decentsgd.init(meet=meet, min_ranks=2)
    torch.manual_seed(0)
    inputs = torch.randn(10_000, 2).to(world.device)
    labels = (inputs.norm(dim=1) > 1).long()  # inside or outside a circle
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)).to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    out.mkdir(parents=True, exist_ok=True)
    checkpoint, partial = out / "checkpoint.pt", out / "checkpoint.partial"
    saved = torch.load(checkpoint) if checkpoint.exists() else None
    # This returns once the model, the optimizer and the scheduler are those of the job.
    gossip = decentsgd.Gossip(
        model, optimizer=optimizer, traffic=0.05, carry={"scheduler": scheduler}, saved=saved
    )

    def save() -> None:
        torch.save(gossip.state_dict(), partial)
        partial.replace(checkpoint)

    try:
        while gossip.steps < steps:  # the count jumps if this rank is dropped and joins again
            index, count = gossip.shard
            batch = index + count * torch.randint(len(inputs) // count, [32])
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            scheduler.step()
            gossip.step()  # last, since a newcomer gets the scheduler as it is here
            if gossip.steps % 500 == 0:
                save()
                print(f"step {gossip.steps}, ranks: {count}", flush=True)
    except decentsgd.Left:  # after SIGTERM
        save()
        raise

    gossip.average()
    gossip.close()
    torch.save(model.state_dict(), out / "model.pt")
    print(f"accuracy {100 * (model(inputs).argmax(dim=1) == labels).float().mean():.1f} %")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meet", metavar="HOST:PORT")
    parser.add_argument("out", type=Path, help="this rank's own folder")
    parser.add_argument("--steps", type=int, default=50_000)
    main(**vars(parser.parse_args()))
