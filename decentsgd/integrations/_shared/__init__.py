"""What the integrations have in common. Private."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """For the imports of a framework, which may not be installed."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"decentsgd.integrations.{extra} needs the {extra} extra ({error}); "
            f"run `pip install 'decentsgd[{extra}]'`"
        ) from error
