"""matplotlib as an optional dependency."""

from pathlib import Path
from typing import Any

from decentsgd.errors import InputError


def pyplot() -> Any:
    """Return matplotlib.pyplot, set up to draw into files."""
    try:
        import matplotlib
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with `pip install matplotlib`") from None
    matplotlib.use("Agg")
    import matplotlib.pyplot

    return matplotlib.pyplot


def save_figure(figure: Any, path: str | Path) -> None:
    """Write the figure in the format that the suffix names (PNG without one), and free it."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png", dpi=130, bbox_inches="tight")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the plot {path}: {error}") from None
    finally:
        pyplot().close(figure)
