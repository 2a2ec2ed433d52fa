"""Kernel launches and host time of a step on a GPU, found without one, on the tests' pretend GPU.

The job is one of 8 ranks at traffic=0.01, overlapped, on NCCL. A launch is a torch operation that computes or
copies, a Triton kernel or an NCCL batch, and views are not counted. Host time is the Python between those
calls, and in Gossip's hooks on the optimizer. What torch, Triton and NCCL take for a launch is not in it.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import JITFunction

import decentsgd
from benchmarks.common import reporting
from benchmarks.speed.lone_rank import GPTS, lone_gossip, tied_gpt

PACKAGE = f"{Path(decentsgd.__file__).parent}/"
WARM_UP = 7  # one period
_TRIALS = 5000


def caller() -> str:
    """The innermost of the package's files on the stack."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename.removeprefix(PACKAGE) if frame else "the loop"


class Stopwatch(TorchFunctionMode):
    """It stands still inside torch and Triton. The time before a call goes to the file that makes it."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = Counter()
        self._since: float | None = time.thread_time()
        self._own_cost = 0.0

    def calibrate(self) -> None:
        """Find what it costs to stop the watch, which even reading a tensor's attribute does."""
        tensor = torch.empty(0)
        self.seconds.clear()
        for _ in range(_TRIALS):
            tensor.data_ptr()
        self._own_cost = sum(self.seconds.values()) / _TRIALS
        self.seconds.clear()

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.excluding(function, *args, **(kwargs or {}))

    def excluding(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._since is None:
            return function(*args, **kwargs)
        passed, self._since = time.thread_time() - self._since, None
        self.seconds[caller()] += passed - self._own_cost
        result = function(*args, **kwargs)
        self._since = time.thread_time()
        return result


class StandingStill(torch.optim.Optimizer):
    """Only its hooks run."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


@contextmanager
def counted(gpu: Any, launches: Counter[str]) -> Iterator[Stopwatch]:
    launch, run, watch = gpu.launch, JITFunction.run, Stopwatch()
    with (
        mock.patch.object(gpu, "launch", lambda *args: (launches.update([caller()]), launch(*args))),
        mock.patch.object(JITFunction, "run", lambda *args, **kwargs: watch.excluding(run, *args, **kwargs)),
        gpu.never_waiting(),
        watch,
    ):
        watch.calibrate()
        yield watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=GPTS, default="124M", help="the GPT's parameters (124M)")
    parser.add_argument("--steps", type=int, default=25, help="counted steps (25, which is four periods)")
    options = parser.parse_args()
    if (steps := options.steps) < 1:
        parser.error("--steps must be at least 1")
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from pretend_gpu import pretending

    model, launches = tied_gpt(options.size), Counter[str]()
    with pretending(triton="count") as gpu:
        optimizer = StandingStill(model.cuda().parameters(), {})
        with lone_gossip(model, optimizer) as gossip:
            for count in (WARM_UP, steps):
                launches.clear()
                with counted(gpu, launches) as watch:
                    for _ in range(count):
                        optimizer.step()
                        gossip.step()
    rows = [
        {"label": name, "launches": launches[name] / steps, "ms": 1e3 * watch.seconds[name] / steps}
        for name in sorted({*launches, *watch.seconds}, key=lambda name: -watch.seconds[name])
    ]
    rows.append({"label": "all"} | {key: sum(row[key] for row in rows) for key in ("launches", "ms")})
    lines = ([row["label"], f"{row['launches']:.1f}", f"{row['ms']:.3f}"] for row in rows)
    paragraphs = [
        f"The mean of {steps} steps. Host time is the Python between the calls into torch and Triton.",
        reporting.table(["caller", "launches a step", "host ms a step"], lines),
    ]
    reporting.publish("launches", f"A step of a GPT of {options.size} on the pretend GPU", paragraphs, rows)


if __name__ == "__main__":
    main()
