"""`python -m decentsgd.export RUN FOLDER`: write a trained language model for transformers."""

import sys

from decentsgd.training.exporting import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
