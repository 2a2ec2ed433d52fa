"""Cut the fashion-sample data set that ships in the package out of the full Fashion-MNIST.

sudo apt install dataset-fashion-mnist
python scripts/make_fashion_sample.py
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from decentsgd.data.formats import read_idx
from decentsgd.errors import InputError

CLASSES = 10
IMAGES_PER_CLASS = {"train": 600, "t10k": 100}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
    # Without a time stamp, a second run writes the same bytes.
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def cut(source: Path, out: Path) -> None:
    for part, count in IMAGES_PER_CLASS.items():
        names = f"{part}-images-idx3-ubyte.gz", f"{part}-labels-idx1-ubyte.gz"
        images, labels = read_idx([source / name for name in names], (1, 28, 28), CLASSES)
        kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(CLASSES)]))
        out.mkdir(parents=True, exist_ok=True)
        write_idx(out / names[0], images[kept, 0])
        write_idx(out / names[1], labels[kept])
        print(f"{out / names[0]}: {len(kept)} images")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "decentsgd/data/sample")
    arguments = parser.parse_args()
    try:
        cut(arguments.source, arguments.out)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
