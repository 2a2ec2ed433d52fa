"""The mean in dense NumPy, with a row for each rank, for a model whose tiles can be told at a glance."""

import hashlib

import numpy as np
import torch
from torch import nn

ROWS, COLUMNS, VECTOR, RANKS = 32, 96, 768, 3
LENGTH = ROWS * COLUMNS + VECTOR
_MATRIX = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)
#: On three ranks, each owns every third column of the matrix and a third of the vector.
TILES = [_MATRIX[:, k::3] for k in range(3)] + np.split(np.arange(ROWS * COLUMNS, LENGTH), 3)
_SYLVESTER = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
SPACING = {2: 0.9957, 4: 0.3352, 8: 0.0308}


def model(dtype=torch.float32):
    return nn.ParameterList([torch.zeros(ROWS, COLUMNS, dtype=dtype), torch.zeros(VECTOR, dtype=dtype)])


def values(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()]).double().cpu().numpy()


def push(t, ranks=RANKS):
    """What each rank's optimizer adds in step t. The ranks partly agree."""
    random = np.random.default_rng(t)
    return 0.01 * (random.normal(size=LENGTH) + random.normal(size=(ranks, LENGTH)))


def add(module, change):
    with torch.no_grad():
        for p, part in zip(module, np.split(change, [ROWS * COLUMNS]), strict=True):
            p += torch.from_numpy(part).view(p.shape).to(p)


def short(x):
    return torch.tensor(x).bfloat16().double().numpy()


def rounded(x, bits, seed):
    """What the Hadamard code makes of whole blocks."""
    digest = hashlib.sha256(str(seed).encode()).hexdigest()
    signs = np.array([1 - 2 * int(bit) for bit in f"{int(digest, 16):0256b}"])
    rotation = np.kron(_SYLVESTER, _SYLVESTER) * signs / 16
    turned = x.reshape(-1, 256) @ rotation.T
    spacing, top = np.sqrt((turned**2).mean(1, keepdims=True)) * SPACING[bits], 2**bits - 1
    levels = (2 * np.floor(turned / spacing) + 1).clip(-top, top)
    scale = short((turned * levels).sum(1, keepdims=True) / (levels**2).sum(1, keepdims=True))
    return (scale * levels @ rotation).reshape(x.shape)


def evened(matrix):
    left, singular, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        singular = 3.4445 * singular - 4.775 * singular**3 + 2.0315 * singular**5
    return left * singular @ right


def unit(x):
    return x / np.linalg.norm(x)


class Dense:
    def __init__(self, bits=None):
        self.bits, self.theta, self.m, self.owners_error = bits, *np.zeros((3, LENGTH))
        self.error = np.zeros((RANKS, LENGTH))

    def code(self, x, seed):
        return rounded(x, self.bits, seed) if self.bits else x

    def meet(self, X, t):
        """The new common model."""
        for tile in TILES:
            d = X[:, tile] - self.theta[tile]
            q = self.code(d + self.error[:, tile], 2 * t)
            self.error[:, tile] = short(self.error[:, tile] + d - q)
            mean = q.mean(0)
            m = 0.5 * self.m[tile] + mean
            s, self.m[tile] = mean + 0.5 * m, short(m)
            r = min(np.sqrt(RANKS), np.linalg.norm(q) / np.sqrt(RANKS) / np.linalg.norm(mean))
            a = ((RANKS / r**2 - 1) / (RANKS - 1)) ** 3  # movements of full rank need no floor on it
            step = a * unit(s) + (r - a) * unit(evened(s)) if s.ndim == 2 else np.sqrt(r) * unit(s)
            step *= np.linalg.norm(mean)
            u = self.code(step + self.owners_error[tile], 2 * t + 1)
            self.owners_error[tile] = short(self.owners_error[tile] + step - u)
            self.theta[tile] += u
        return self.theta.copy()


def train(steps, period, delay=0, bits=None, lead=0, push=push):
    """All ranks' models, with whatever is in flight landed."""
    dense, X, flights = Dense(bits), np.zeros((RANKS, LENGTH)), {}
    for t in range(steps):
        X = X + push(t) + flights.pop(t, 0)
        if (t + lead + 1) % period == 0:
            flights[t + delay] = dense.meet(X, t) - X
        X = X + flights.pop(t, 0)
    return X + sum(flights.values())


def assert_near(got, wanted, share=1e-3):
    assert np.linalg.norm(got - wanted) < share * np.linalg.norm(wanted)
