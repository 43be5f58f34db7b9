"""Show how each pair of devices is joined, and the CPUs nearest to each."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence

from gpuhal.cli import _host
from gpuhal.cli._output import ABSENT, note, print_json, table
from gpuhal.cli._table import Cell
from gpuhal.cli._text import ranges
from gpuhal.model.enums import LinkPath
from gpuhal.model.records import Link
from gpuhal.model.snapshot import DeviceSnapshot

# Three letters each, so that 16 devices fit in 80 columns.
_PATHS = {
    LinkPath.SAME_BOARD: ("BRD", "on the same board"),
    LinkPath.SINGLE_SWITCH: ("PIX", "through one PCIe switch"),
    LinkPath.MULTIPLE_SWITCHES: ("PXB", "through several PCIe switches"),
    LinkPath.HOST_BRIDGE: ("PHB", "through a PCIe host bridge"),
    LinkPath.NUMA_NODE: ("NOD", "between host bridges of one NUMA node"),
    LinkPath.SYSTEM: ("SYS", "between NUMA nodes"),
    LinkPath.UNKNOWN: (ABSENT, "not known"),
}
_DIRECT = "Ln", "n direct links (NVLink, IXLink), also through a switch"
_SELF = "X", "the device itself"


def configure(parser: argparse.ArgumentParser) -> None:
    _host.add_common_options(parser)
    parser.add_argument(
        "--paths", action="store_true", help="show PCIe paths even where there are direct links"
    )


def run(arguments: argparse.Namespace) -> int:
    with _host.open_from(arguments) as host:
        _host.explain_absences(host)
        chosen = _host.chosen_devices(host, _host.device_keys(arguments))
        snapshot = host.snapshot([])
    chips = [snapshot.devices[index] for index in sorted({it.info.index for it in chosen})]
    ids = {chip.id for chip in chips}
    links = [link for link in snapshot.links if link.a in ids and link.b in ids]
    if arguments.json:
        keys = "pci_address", "affinity", "board"
        devices = [_host.identity(it) | {key: getattr(it, key) for key in keys} for it in chips]
        print_json({"devices": devices, "links": links})
    elif chips:
        cells = {(link.a, link.b): _cell(link, arguments.paths) for link in links}
        print(_matrix(chips, cells), _legend(list(cells.values())), _affinity(chips), sep="\n\n")
        failed = ranges(chip.index for chip in chips if chip.health.state == "failed")
        note(failed and f"Failed: GPU {failed}; see `gpuhal health`.", _host.simulated_note(chips))
    return 0


def _cell(link: Link, paths_only: bool) -> Cell:
    if link.direct_links and not paths_only:
        return Cell(f"L{link.direct_links}", "green")
    return Cell(_PATHS[link.path][0])


def _matrix(chips: Sequence[DeviceSnapshot], cells: Mapping[tuple[str, str], Cell]) -> str:
    def cell(a: DeviceSnapshot, b: DeviceSnapshot) -> Cell:
        return cells.get((a.id, b.id)) or cells.get((b.id, a.id)) or Cell(_SELF[0], "dim")

    headers = [f"{chip.index:>3}" for chip in chips]
    rows = [[a.index, *(cell(a, b) for b in chips)] for a in chips]
    return table(["GPU", *headers], rows, right=set(headers), gap=1)


def _legend(cells: Sequence[Cell]) -> str:
    used = {_DIRECT[0] if cell.text.startswith("L") else cell.text for cell in cells} | {_SELF[0]}
    return table(["", ""], [it for it in (_SELF, _DIRECT, *_PATHS.values()) if it[0] in used])


def _affinity(chips: Sequence[DeviceSnapshot]) -> str:
    rows = [
        (
            chip.index,
            chip.name,
            chip.pci_address,
            chip.affinity and chip.affinity.numa_node,
            chip.affinity and ranges(chip.affinity.cpus).replace(",", ", "),
        )
        for chip in chips
    ]
    return table(["GPU", "NAME", "PCI ADDRESS", "NUMA", "NEAREST CPUS"], rows)
