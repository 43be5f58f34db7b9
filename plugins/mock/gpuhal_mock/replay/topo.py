"""Reads the matrix of `nvidia-smi topo -m`. Pasting ruins its columns, so only words count."""

from __future__ import annotations

import re
import reprlib
from functools import cache
from typing import NamedTuple

from gpuhal import Affinity, DeviceSnapshot, InputError, Link, LinkPath
from gpuhal.sdk import sysfs
from gpuhal_mock.replay.recording import MOST_CPUS, RecordedDevice, Recording, check_device_count
from gpuhal_mock.replay.text import line_at

_PATHS = {
    "INTE": LinkPath.SAME_BOARD,
    "PIX": LinkPath.SINGLE_SWITCH,
    "PXB": LinkPath.MULTIPLE_SWITCHES,
    "PHB": LinkPath.HOST_BRIDGE,
    "NODE": LinkPath.NUMA_NODE,
    "SYS": LinkPath.SYSTEM,
    "SOC": LinkPath.SYSTEM,
}
_DIRECT = re.compile(r"(?:NV|IX)([0-9]{1,3})")
_GPU = re.compile(r"GPU[0-9]+")
_NUMBERS = re.compile(r"[0-9,-]+|N/A")
_LEGEND_ENTRY = re.compile(r"^[ \t]*([A-Z][A-Z0-9#]{1,7})[ \t]*=", re.MULTILINE)

# The header's underline after its escape character was lost or spelt out, and Markdown's marks.
_DEBRIS = re.compile(r"(?:\^\[|\\?[ex]?(?:033|1b)?|[\ufffd\u241b])\[[0-9]{1,2}m|[|>`\u200b]")


class _Row(NamedTuple):
    line: int
    words: list[str]


def parse(text: str, start: int) -> Recording:
    body = _DEBRIS.sub(" ", text[start:])
    lines = [
        _Row(number, words)
        for number, line in enumerate(body.split("\n"), line_at(text, start))
        if (words := line.split()) and line.strip(" \t-:")
    ]
    lines = lines[_best_header(lines) :]
    header, below = _header(lines)
    first_other = next((n for n, it in enumerate(header) if not _GPU.fullmatch(it)), len(header))
    names = header[:first_other]
    check_device_count(len(names))
    if not names or names != [f"GPU{n}" for n in range(len(names))]:
        raise InputError(f"line {lines[0].line}: the header does not run GPU0, GPU1 and so on")
    columns = header[: header.index("CPU")] if "CPU" in header else header
    rows = _rows(below, names, columns)
    legend = set(_LEGEND_ENTRY.findall(body))
    links = _labels(rows, legend)
    cells = [row.words for row in rows]
    _check_symmetry(rows, links)
    facts = sum(word in ("Affinity", "ID") for word in header)
    if rows[-1].line == line_at(text, len(text)):
        _check_last_row_is_whole(rows, len(columns) + facts)
    affinities = _affinities(rows, len(columns), facts)
    iluvatar = any(label.startswith(("IX", "INTE")) for label in (*links, *legend))
    vendor = "iluvatar" if iluvatar else "nvidia"
    return Recording(
        kind="nvidia-smi topo -m",
        devices=tuple(
            RecordedDevice(snapshot=DeviceSnapshot(vendor=vendor, affinity=affinity))
            for affinity in affinities
        ),
        link=lambda a, b: min(
            links[cells[a][b]], links[cells[b][a]], key=lambda link: link.direct_links or 0
        ),
    )


def _is_first_row(words: list[str]) -> bool:
    return words[:2] == ["GPU0", "X"]


def _best_header(lines: list[_Row]) -> int:
    """A peer-access matrix looks the same, but has no affinity columns."""
    headers = [n for n, it in enumerate(lines) if it.words[0] == "GPU0" and it.words[1:2] != ["X"]]
    if not headers:
        raise InputError("the matrix has no header line, which starts with GPU0")
    return next((n for n in headers if "Affinity" in lines[n].words), headers[0])


def _header(lines: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header's words, which may be wrapped, and the lines below them."""
    end = next((n for n, it in enumerate(lines) if _is_first_row(it.words)), None)
    if end is None or end == 0:
        raise InputError(
            f"it is truncated, or is no matrix: line {lines[0].line} has no row 'GPU0 X' below it"
        )
    return [word for line in lines[:end] for word in line.words], lines[end:]


def _rows(lines: list[_Row], names: list[str], columns: list[str]) -> list[_Row]:
    """Each GPU's row, without its name, and with any wrapped part joined on."""
    rows, labels, position = [], set(columns), 0
    for name in names:
        if position == len(lines):
            raise InputError(f"it is truncated: the row of {name} is missing")
        number, (label, *words) = lines[position]
        if label != name:
            raise InputError(
                f"line {number}: the row of {name} is missing; found {reprlib.repr(label)}"
            )
        position += 1
        while position < len(lines) and (more := lines[position].words)[0] not in labels:
            if len(words) >= len(columns) and not all(map(_NUMBERS.fullmatch, more)):
                break
            words += more
            position += 1
        if len(words) < len(columns):
            cause = "it is truncated" if position == len(lines) else f"line {number}"
            raise InputError(f"{cause}: {name} has {len(words)} of {len(columns)} cells")
        rows.append(_Row(number, words))
    return rows


def _labels(rows: list[_Row], legend: set[str]) -> dict[str, Link]:
    """What each label between two GPUs means."""
    # `topo -mp` hides direct links, and leaves them out of its legend.
    none = None if "PIX" in legend and not legend & {"NV#", "IX#"} else 0
    links: dict[str, Link] = {}
    for n, (line, words) in enumerate(rows):
        if words[n] != "X":
            raise InputError(f"line {line}: cell {n + 1} of GPU{n}, which is itself, is not X")
        for label in sorted({*words[:n], *words[n + 1 : len(rows)]}.difference(links)):
            if label in _PATHS:
                links[label] = Link(path=_PATHS[label], direct_links=none)
            elif direct := _DIRECT.fullmatch(label):
                links[label] = Link(direct_links=int(direct[1]))  # it hides the PCI path
            elif label in ("OK", "NS", "CNS", "GNS", "TNS", "DR"):
                raise InputError("it is the matrix of topo -p2p: save nvidia-smi topo -m instead")
            elif label == "N/A" or label in legend:
                links[label] = Link()
            else:
                raise InputError(f"line {line}: {reprlib.repr(label)} is not a kind of link")
    return links


def _check_symmetry(rows: list[_Row], links: dict[str, Link]) -> None:
    for a, (line, words) in enumerate(rows):
        for b in range(a):
            one, other = words[b], rows[b].words[a]
            if one != other and not (links[one].direct_links and links[other].direct_links):
                raise InputError(f"line {line}: GPU{a} to GPU{b} is {one}, but {other} in reverse")


def _check_last_row_is_whole(rows: list[_Row], columns: int) -> None:
    """Where the file ends within that row, cells that it lacks are cut off, not blank."""
    if len(rows[-1].words) < max((len(row.words) for row in rows[:-1]), default=columns):
        raise InputError(f"it is truncated: line {rows[-1].line} stops early")


def _affinities(rows: list[_Row], cells: int, facts: int) -> list[Affinity | None]:
    """The `facts` after a row's cells are its CPUs, its NUMA node and its memory's own node."""
    cpu_list = cache(_cpu_list)
    found: list[Affinity | None] = []
    for row in rows:
        tail = row.words[cells:]
        if len(tail) > facts or not all(map(_NUMBERS.fullmatch, tail)):
            extra = reprlib.repr(" ".join(tail))
            raise InputError(f"line {row.line}: {extra} does not fit the header's last columns")
        cpus, node, *_ = [*tail, "N/A", "N/A"]
        # Blank cells leave no word, so a lone number among several columns could be in any.
        if cpus == "N/A" or (len(tail) == 1 < facts and cpus.isdecimal()):
            found.append(None)
            continue
        try:
            numa_node = int(node) if node.isdecimal() else None
            found.append(Affinity(cpus=cpu_list(cpus), numa_node=numa_node))
        except ValueError:
            raise InputError(
                f"line {row.line}: {reprlib.repr(cpus)} is not a rising list of CPUs below "
                f"{MOST_CPUS}, such as 0-15,64-79"
            ) from None
    return found


def _cpu_list(text: str) -> frozenset[int]:
    numbers = [int(number) for number in re.split("[,-]", text)]
    if numbers != sorted(numbers) or numbers[-1] >= MOST_CPUS:
        raise ValueError(text)
    return sysfs.parse_cpu_list(text)
