"""Text for a terminal, which callers' names must not be able to control."""

import sys
from collections.abc import Sequence
from typing import Self

_BAR_WIDTH = 30


def printable(text: str) -> str:
    """With an escape for each control character, and for those that reorder or hide text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def escaped(text: str) -> str:
    """Printable, and different for different texts."""
    return printable(text.replace("\\", "\\\\"))


def unescaped(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode("unicode_escape")


def size(count: int) -> str:
    units = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    power = (count.bit_length() - 1) // 10
    return f"{count / 1024**power:.1f} {units[power - 1]}" if power > 0 else f"{count} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class ProgressBar:
    """One line on standard error, if that is a terminal. It is cleared at the end of a `with`."""

    def __init__(self, label: str) -> None:
        self._label = label

    def show(self, done: int, total: int) -> None:
        filled = "#" * (_BAR_WIDTH * done // max(total, done, 1))
        self._write(f"{self._label} [{filled:{_BAR_WIDTH}}] {done}/{total}")

    def clear(self) -> None:
        self._write("")

    def __enter__(self) -> Self:
        self._write(self._label)
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def _write(self, line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
