"""argparse types for the commands' flags. No large library is imported, so --help is fast."""

import argparse
from collections.abc import Callable


def at_least(low: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"must be {low} or more")
        return int(text)

    return number
