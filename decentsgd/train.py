"""`mpirun -np 8 python -m decentsgd.train`: train a model. See `--help`."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

from decentsgd.comm.launch import launcher_rank
from decentsgd.commands import BAD_INPUT, FAILED, INTERRUPTED, print_error
from decentsgd.errors import InputError, PeerTimeout
from decentsgd.training import command, signals
from decentsgd.world import leave


def run(argv: Sequence[str], comm: Any = None) -> int:
    """Train as `python -m decentsgd.train ARGV` does, and return its exit code. All ranks of `comm` call it.

    `comm` is an mpi4py communicator or a group, by default the whole job. The call seeds the global random
    generators.
    """
    return command.run(argv, comm, _reporter)


def _reporter() -> command.Reporter:
    import decentsgd.reporting.command

    return decentsgd.reporting.command


def main() -> None:
    # For the life of the process: a signal that comes as the job starts or ends must not kill it either.
    signals.listen()
    try:
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        # Every rank gets it, anywhere in its work, so none can wait for another.
        if launcher_rank() == 0:
            print("interrupted; --resume continues from the last checkpoint", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)
    except (InputError, PeerTimeout) as error:
        # One rank alone has met it, so this exit ends the job without waiting for the others.
        print_error(" ".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    gc.freeze()  # spares the interpreter a last walk through all of torch's objects
    leave(code)


if __name__ == "__main__":
    main()
