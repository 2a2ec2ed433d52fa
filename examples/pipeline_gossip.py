"""A small language model in two stages, whose replicas gossip stage by stage.

    mpirun -np 4 python examples/pipeline_gossip.py

Four ranks are two replicas, eight are four. The model learns to continue arithmetic sequences. No rank
builds all of it, and its first and last layers share a weight although they live on different ranks.
"""

import argparse
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import decentsgd
from decentsgd.pipeline import Pipeline

VOCABULARY, WIDTH, LENGTH = 16, 32, 8


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(
            WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )

    def forward(self, hidden):
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        return super().forward(hidden, mask, is_causal=True)


def layers():
    """The two ends are made here, to be tied. Each of the others is built only by the rank that runs it."""
    embedding, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    embedding.weight = head.weight
    return [embedding, Block, Block, partial(nn.LayerNorm, WIDTH), head]


def sequences(count, generator):
    """Tokens, and the token after each. A sequence's first two tokens settle the rest."""
    start = torch.randint(VOCABULARY, (count, 1), generator=generator)
    stride = torch.randint(1, 4, (count, 1), generator=generator)
    tokens = (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:]


def next_token_loss(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="default: 150")
    parser.add_argument("--out", default="pipeline_gossip.pt", help="where to save the unsplit model")
    options = parser.parse_args()

    world = decentsgd.init()
    torch.manual_seed(0)
    pipe = Pipeline(layers(), stages=2, microbatches=2)
    optimizer = torch.optim.AdamW(pipe.module.parameters(), lr=0.01)
    gossip = decentsgd.Gossip(pipe.module, comm=pipe.replicas)

    # The stages of a replica see the same batches; different replicas see different ones.
    generator = torch.Generator().manual_seed(pipe.replica_index)
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = pipe.train_step(*sequences(32, generator), next_token_loss)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        gossip.step()
        if world.rank == 0 and step % 25 == 0:
            print(f"step {step:4}  loss {loss:.3f}", flush=True)
    gossip.average()

    if pipe.replica_index == 0:
        pipe.module.eval()
        tokens, targets = sequences(256, generator)
        logits = pipe.predict(tokens)
        if pipe.is_last:
            right = logits.argmax(-1).cpu() == targets
            print(f"accuracy from the third token on: {right[:, 1:].float().mean():.1%}", flush=True)
        state = pipe.full_state_dict()
        if pipe.is_first:
            torch.save(state, options.out)
            print(f"saved {options.out}", flush=True)


if __name__ == "__main__":
    main()
