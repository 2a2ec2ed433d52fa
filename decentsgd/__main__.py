"""`python -m decentsgd`: list the commands."""

import sys

COMMANDS = """\
decentsgd has these commands; each explains itself with --help:

  mpirun -np 8 python -m decentsgd.train     train a model (or torchrun, or --virtual 8 in one process)
  mpirun -np 2 python -m decentsgd.profile   measure the network and a model
  python -m decentsgd.meet HOST:PORT         be the meeting point of machines that come and go
  python -m decentsgd.plan                   inspect a graph and its schedules
  python -m decentsgd.evaluate FOLDER        test a saved model
  python -m decentsgd.export FOLDER OUT      write a language model for transformers
  python -m decentsgd.report FOLDER ...      compare runs"""

if __name__ == "__main__":
    asked = sys.argv[1:] in ([], ["-h"], ["--help"])
    print(COMMANDS, file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)
