"""Numbers as messages and commands print them."""

from collections.abc import Iterable


def byte_unit(size_bytes: float) -> tuple[int, str]:
    """The decimal unit in which a size has one to three digits, as (bytes in the unit, its symbol)."""
    for power, symbol in enumerate(["B", "kB", "MB", "GB", "TB"]):
        if size_bytes < 999.5 * 1000**power:
            return 1000**power, symbol
    return 1000**5, "PB"


def size_text(size_bytes: float) -> str:
    unit, symbol = byte_unit(size_bytes)
    return f"{size_bytes / unit:.3g} {symbol}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c"."""
    words = list(words)
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(set(ranks))
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
