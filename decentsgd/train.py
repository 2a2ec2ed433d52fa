"""`mpirun -np 8 python -m decentsgd.train`: train a model. See `--help`."""

import gc
import sys

from decentsgd import training
from decentsgd.training import signals
from decentsgd.world import leave


def main() -> None:
    # For the life of the process: a signal that comes as the job starts or ends must not kill it either.
    signals.listen()
    code = training.run(sys.argv[1:])
    gc.freeze()  # spares the interpreter a last walk through all of torch's objects
    leave(code)


if __name__ == "__main__":
    main()
