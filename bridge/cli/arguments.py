"""Argument parsing shared by the commands that are not Kaldi's."""

import argparse
import math
from collections.abc import Callable

from bridge.cli.main import COMMANDS


def make_parser(command: str, example: str) -> argparse.ArgumentParser:
    """A parser whose help ends with `example`."""
    summary = COMMANDS[command][1]
    return argparse.ArgumentParser(
        f"kaldi-bridge {command}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An argument type for numbers above zero."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
        return value

    return number
