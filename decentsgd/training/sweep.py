"""The runs of a sweep, one after another."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.group import Group
from decentsgd.commands import BAD_INPUT, DONE, FAILED, STOPPED, print_error
from decentsgd.errors import Explained
from decentsgd.formatting import counted
from decentsgd.training import signals

if TYPE_CHECKING:
    from decentsgd.training.options.command_line import Request

_log = logging.getLogger("decentsgd")


def run_all(
    requests: Sequence[Request], train: Callable[[Request], int], group: Group | None, prints: bool
) -> int:
    """Each run resumes from its own folder, so the sweep needs no state. Returns the exit code."""
    say = (lambda text: print(text, flush=True)) if prints else (lambda text: None)
    codes: dict[str | None, int] = {}
    for number, request in enumerate(requests, start=1):
        say(f"run {number} of {len(requests)}: {request.name}")
        code = _attempt(train, request, alone=group is None or group.size == 1)
        say("")
        if code == STOPPED:
            break
        codes[request.name] = code
        if _signalled(group):
            break
    failed, left = [name for name, code in codes.items() if code != DONE], len(requests) - len(codes)
    say(f"sweep: {len(codes) - len(failed)} of {counted(len(requests), 'run')} done")
    for name in failed:
        say(f"  {'refused' if codes[name] == BAD_INPUT else 'failed'}: {name}")
    if left:
        say(f"  stopped with {left} to go; repeat the command to continue")
        return STOPPED
    return BAD_INPUT if set(codes.values()) == {BAD_INPUT} else FAILED if failed else DONE


def _attempt(train: Callable[[Request], int], request: Request, alone: bool) -> int:
    """Among several processes an exception has to end the job, since the others may be waiting anywhere."""
    try:
        return train(request)
    except Exception as error:
        if not alone:
            raise
        if isinstance(error, Explained):
            print_error(str(error))
        else:
            _log.exception(f"error: the run {request.name} raised an exception")
        return FAILED


def _signalled(group: Group | None) -> bool:
    if group is None:
        return bool(signals.received())
    with contextlib.closing(Agreement(group)) as ranks:
        return any(ranks.gather(signals.received(), "between two runs").values())
