"""matplotlib as an optional dependency."""

import os
import re
from pathlib import Path
from typing import Any

from decentsgd.errors import InputError

# How matplotlib signs PNG, SVG, PostScript and PGF files. A PDF is known by its first bytes, since a paper
# may hold the signatures of its figures.
_BY_MATPLOTLIB = re.compile(
    rb"\A%PDF-1\.4\n%\xac\xdc \xab\xba|Software\0Matplotlib|<dc:title>Matplotlib v|% ?Creator: Matplotlib"
)


def pyplot() -> Any:
    """Return matplotlib.pyplot, set up to draw into files."""
    try:
        import matplotlib
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with `pip install matplotlib`") from None
    matplotlib.use("Agg")
    import matplotlib.pyplot

    return matplotlib.pyplot


def check_replaceable(path: str | Path) -> None:
    """A plot replaces only an earlier plot, and not a photograph or the paper that is to include it."""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            start = file.read(1000)
        if start and not _BY_MATPLOTLIB.search(start):
            raise InputError(f"{path} is there already and is not a plot; remove it, or name another file")


def save_figure(figure: Any, path: str | Path) -> None:
    """Write the figure in the format that the suffix names (PNG without one), and free it."""
    path = Path(path)
    check_replaceable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png", dpi=130, bbox_inches="tight")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the plot {path}: {error}") from None
    finally:
        pyplot().close(figure)
