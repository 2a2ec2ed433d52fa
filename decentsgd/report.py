"""`python -m decentsgd.report RUN...`: compare runs in a table and a plot."""

import sys

from decentsgd.reporting.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
