"""How a run ends."""

import sys

from decentsgd.errors import Explained

DONE, FAILED, BAD_INPUT, STOPPED = 0, 1, 2, 75


class Failure(Explained):
    """The run cannot go on, for a reason that the message states in full."""


def print_error(text: str) -> None:
    print(f"error: {text}", file=sys.stderr, flush=True)
