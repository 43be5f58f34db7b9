"""Data goes to standard output and messages to standard error. Foreign text stays text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

from gpuhal.model import codec

ABSENT = "-"


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def message(text: str) -> None:
    print(f"gpuhal: {printable(text)}", file=sys.stderr)


def print_json(data: object, *, indent: int | None = 2) -> None:
    """Print plain values or gpuhal's records."""
    print(json.dumps(codec.encode(data), indent=indent), flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A plain table, in which None is a dash."""
    from prettytable import PrettyTable

    grid = PrettyTable(
        headers, border=False, align="l", left_padding_width=0, right_padding_width=2
    )
    for row in rows:
        grid.add_row([ABSENT if cell is None else printable(str(cell)) for cell in row])
    return "\n".join(line.rstrip() for line in grid.get_string().splitlines())
