"""Ranks that leave `join()` after different numbers of steps, against a dense recurrence. For any group."""

import numpy as np

import dense
from decentsgd import Gossip


def check_join(comm, lengths, leader=False, **options):
    """Two epochs. A rank without data takes no local step, and offers no loss."""
    model, longest = dense.Vector(), max(lengths)
    gossip = Gossip(model, "ring", "matcha", algorithm="leader" if leader else "mix", group=comm, **options)
    for first in (0, longest):
        with gossip.join():
            dense.train(gossip, model, comm, range(first, first + lengths[comm.rank]), loss=leader)
        assert gossip.steps == first + longest
    gossip.close()

    X, pending = dense.start(comm.size), 0
    for t in range(2 * longest):
        trains = t % longest < np.array(lengths)
        X = X - 0.1 * (X - dense.pull(t, comm.size)) * trains[:, None]
        rule = dense.leader(present=trains) if leader else dense.mix
        if rounds := gossip.schedule.rounds_at(t):
            X = Y = X + pending
            for round_ in rounds:
                Y = rule(Y, round_.arcs, t)
            X, pending = (X, Y - X) if options.get("overlap") else (Y, 0)
    dense.assert_row(model, X + pending, comm)
