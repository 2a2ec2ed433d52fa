"""All ranks' training as one array, in modelled time: fast enough to tune many methods on many networks.

The model is a perceptron with 32 hidden units, on images at half their size, which are dealt out by Dirichlet
0.1. Drift correction and outer momentum follow the product's rules.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from decentsgd import data

HIDDEN, BATCH, MOST_STEPS, TEST_EVERY, TESTED = 32, 16, 3000, 10, 4000


class Talk(NamedTuple):
    """A step's rounds."""

    matrix: np.ndarray
    seconds: float
    rounds: int


class Setting(NamedTuple):
    lr: float
    #: Of the outer step, which follows each `cycle` of rounds. The inner rate is lowered to make up for it.
    momentum: float
    drift: float
    cycle: int
    step_s: float


class Images:
    def __init__(self, name: str, root: str | None) -> None:
        loaded = data.load(name, root)
        self.classes, self.shards = loaded.classes, functools.cache(self._shards)
        self.x, self.y = _halved(loaded.train, len(loaded.train))
        self.test_x, self.test_y = _halved(loaded.test, min(len(loaded.test), TESTED))

    def _shards(self, ranks: int, seed: int) -> np.ndarray:
        return np.array(data.split(self.y, "dirichlet:0.1", ranks, seed))


def _halved(samples: data.samples.Samples, count: int) -> tuple[np.ndarray, np.ndarray]:
    """With a last column of ones, for the bias."""
    ((x, y),) = samples.batches([np.arange(count)])
    x = x.unfold(2, 2, 2).unfold(3, 2, 2).mean((4, 5)).flatten(1).numpy()
    return np.pad(x, ((0, 0), (0, 1)), constant_values=1), y.numpy()


@np.errstate(all="ignore")  # some settings diverge
def train(
    images: Images,
    ranks: int,
    talk_at: Callable[[int], Talk | None],
    setting: Setting,
    accuracy: float,
    seed: int,
    bound: float,
) -> float:
    """The seconds until the mean model has this test accuracy, or infinity if that is past the bound."""
    random, shards, inputs = np.random.default_rng(seed), images.shards(ranks, seed), images.x.shape[1]
    start = [
        random.normal(0, rows**-0.5, rows * n) for rows, n in ((inputs, HIDDEN), (HIDDEN, images.classes))
    ]
    x = np.tile(np.concatenate([*start, np.zeros(images.classes)], dtype=np.float32), (ranks, 1))
    theta, m, c, gradient = x.copy(), np.zeros_like(x), np.zeros_like(x), np.zeros_like(x)
    lr, seconds, rounds, since = setting.lr * (1 - setting.momentum), 0.0, 0, 0

    def layers(x: np.ndarray) -> list[np.ndarray]:
        parts = np.split(x, [inputs * HIDDEN, -images.classes], axis=1)
        return [part.reshape(len(x), rows, -1) for part, rows in zip(parts, (inputs, HIDDEN, 1), strict=True)]

    (first, second, bias), (d_first, d_second, d_bias) = layers(x), layers(gradient)
    for t in range(MOST_STEPS):
        batch = np.take_along_axis(shards, random.integers(shards.shape[1], size=(ranks, BATCH)), 1)
        seen = images.x[batch]
        hidden = np.maximum(seen @ first, 0)
        scores = hidden @ second + bias
        error = np.exp(scores - scores.max(2, keepdims=True))
        error /= error.sum(2, keepdims=True)
        error[np.arange(ranks)[:, None], np.arange(BATCH), images.y[batch]] -= 1
        error *= lr / BATCH
        d_second[:], d_bias[:] = hidden.mT @ error, error.sum(1, keepdims=True)
        np.matmul(seen.mT, error @ second.mT * (hidden > 0), out=d_first)
        x -= gradient
        if setting.drift:
            x += c  # at a constant rate, c may include it
        seconds, since = seconds + setting.step_s, since + 1
        if talk := talk_at(t):
            change = (talk.matrix - np.eye(ranks)).astype(np.float32) @ x
            x += change
            if setting.drift:
                c += setting.drift / since * change
            cycles, rounds = divmod(rounds + talk.rounds, setting.cycle)
            seconds, since = seconds + talk.seconds, 0
            if setting.momentum and cycles:
                delta = theta - x
                m = setting.momentum * m + delta
                x[:] = theta = theta - (delta + setting.momentum * m)
        if seconds > bound or not math.isfinite(bias.sum()):
            break
        if (t + 1) % TEST_EVERY == 0:
            (a,), (b,), (offset,) = layers(x.mean(0, keepdims=True))
            guesses = (np.maximum(images.test_x @ a, 0) @ b + offset).argmax(1)
            if 100 * np.mean(guesses == images.test_y) >= accuracy:
                return seconds
    return math.inf
