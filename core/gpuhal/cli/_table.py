"""Fits rows to the terminal. In a pipe each row stays whole, on one line."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from gpuhal.cli._text import DEFAULT_COLUMNS, clipped, columns, paint, printable, width_of, wrapped

ABSENT = "-"

_NARROWEST = 12  # of a column that is clipped or wrapped
_NARROWEST_PROSE = 32
_INDENT = "    "


class Cell(NamedTuple):
    """Text in one of `paint`'s styles."""

    text: str
    style: str | None = None


class _Column:
    def __init__(self, cells: Sequence[Cell], *, right: bool, clip: bool) -> None:
        self.cells = cells
        self.right = right
        self.clip = clip
        self.width = max(width_of(cell.text) for cell in cells)

    def longest_word(self) -> int:
        return max(width_of(word) for cell in self.cells for word in cell.text.split(" "))

    def lines(self, row: int) -> Iterator[str]:
        text, style = self.cells[row]
        for line in [clipped(text, self.width)] if self.clip else wrapped(text, self.width):
            padding = " " * (self.width - width_of(line))
            yield padding + paint(line, style) if self.right else paint(line, style) + padding


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    optional: Sequence[str] = (),
    clip: Collection[str] = (),
    prose: bool = False,
    gap: int = 2,
) -> str:
    """A plain table, in which None is a dash. Empty headers are not printed.

    Columns are named by their headers. Where room is short, the `optional` ones go, last first;
    then those in `clip` are cut; then the widest wrap. If the last is `prose`, it moves beneath
    its row before it gets too narrow to read.
    """
    grid = [[_cell(each) for each in row] for row in rows]
    if any(headers):
        grid.insert(0, [Cell(printable(header), "bold") for header in headers])
    if not grid:
        return ""
    named = [
        (header, _Column(cells, right=header in right, clip=header in clip))
        for header, cells in zip(headers, zip(*grid, strict=True), strict=True)
    ]
    room = columns()
    for unwanted in reversed(optional):
        if _excess([column for _, column in named], room or DEFAULT_COLUMNS, gap) > 0:
            named = [(header, column) for header, column in named if header != unwanted]
    shown = [column for _, column in named]
    beneath = None
    if room is not None:
        excess = _excess(shown, room, gap)
        if prose and excess > 0 and shown[-1].width - excess < _NARROWEST_PROSE:
            beneath = shown.pop()
            beneath.width = room - len(_INDENT)
        _shrink(shown, room, gap)
    lines = []
    for row in range(len(grid)):
        for parts in zip_longest(*(column.lines(row) for column in shown)):
            filled = (part or " " * column.width for part, column in zip(parts, shown, strict=True))
            lines.append((" " * gap).join(filled))
        if beneath and beneath.cells[row].text and (row or not any(headers)):
            lines += [_INDENT + line for line in beneath.lines(row)]
    return "\n".join(line.rstrip() for line in lines)


def _cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return Cell(printable(value.text), value.style)
    return Cell(ABSENT if value is None else printable(str(value)))


def _excess(shown: Sequence[_Column], room: int, gap: int) -> int:
    return sum(column.width + gap for column in shown) - gap - room


def _shrink(shown: Sequence[_Column], room: int, gap: int) -> None:
    if _excess(shown, room, gap) <= 0:
        return
    for column in shown:
        column.width = min(column.width, room)
    gentlest_first = (
        {column: _NARROWEST for column in shown if column.clip},
        {column: max(column.longest_word(), _NARROWEST) for column in shown},
        dict.fromkeys(shown, _NARROWEST),
        dict.fromkeys(shown, 4),
    )
    for floors in gentlest_first:
        while _excess(shown, room, gap) > 0:
            able = [column for column, floor in floors.items() if column.width > floor]
            if not able:
                break
            max(able, key=lambda column: column.width).width -= 1
