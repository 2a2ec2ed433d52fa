"""The mean of all ranks' movements, in two trips of a few bits a value, with an outer step between them.

`rule.py` spends `traffic`, and `turn.py` is one meeting from top to bottom; `tree.py` is the same on a sparse
graph. `tiles.py` says who owns what, and `layout.py` where that lies in memory. `formats.py` says what
travels, and `owner.py` how the mean movement becomes a step. `fused.py` and `kernels/` do the same faster.
"""

from decentsgd.algorithms.mean.rule import Mean

__all__ = ["Mean"]
