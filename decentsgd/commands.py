"""What all commands share: their exit codes, and how they tell of bad input."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from decentsgd.errors import InputError

DONE, FAILED, BAD_INPUT, STOPPED, INTERRUPTED = 0, 1, 2, 75, 130


class Parser(argparse.ArgumentParser):
    """It raises where argparse would print and exit, so that one rank can speak for all."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def explained(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse replaces the text of a ValueError with its own, and keeps that of an ArgumentTypeError."""

    def wrapper(word: str) -> Any:
        try:
            return read(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return wrapper


def print_error(text: str) -> None:
    print(f"error: {text}", file=sys.stderr, flush=True)
