"""List the devices, with their memory, load and health."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Mapping

from gpuhal.cli import _host
from gpuhal.cli._output import message, note, print_json
from gpuhal.cli._overview import MEMORY, VITAL_SIGNS, as_json, overview, short_ids, with_slices
from gpuhal.host.ledger_path import may_have_cordons
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot


def configure(parser: argparse.ArgumentParser) -> None:
    _host.add_common_options(parser)
    parser.add_argument(
        "-w", "--wide", action="store_true", help="add whole ids, PCI addresses and drivers"
    )
    parser.add_argument(
        "--ledger", metavar="FILE", help="where the cordons are (default: see gpuhal leases)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.owns_process:
        gc.disable()  # The process ends in a moment, and a collection is slow in a forked worker.
    with _host.open_from(arguments, reap=False) as host:
        _host.explain_absences(host)
        chosen = _host.chosen_devices(host, _host.device_keys(arguments))
        snapshot = host._summary_snapshot(MEMORY + VITAL_SIGNS)
    devices = _host.labelled(snapshot, chosen)
    shown = with_slices(devices).values()
    cordons, remarks = _cordons(snapshot, with_slices(devices), arguments.ledger)
    if arguments.json:
        listed = [*map(as_json, devices.values())]
        print_json({"plugins": snapshot.plugins, "devices": listed, "cordons": cordons})
    elif devices:
        facts: dict[str, Mapping[str, object]] = {
            "ID": {it.id: it.id for it in shown} if arguments.wide else short_ids(snapshot),
            "PCI ADDRESS": {it.id: it.pci_address for it in shown},
            "VENDOR": {it.id: it.vendor for it in shown},
            "DRIVER": {it.id: it.driver_version for it in shown},
        }
        if cordons:
            facts["CORDONED"] = {it.id: "yes" if it.id in cordons else "no" for it in shown}
        optional = [] if arguments.wide else ["PCI ADDRESS", "VENDOR", "DRIVER"]
        print(overview(devices, VITAL_SIGNS, facts=facts, optional=optional))
        note(*remarks)
    return 0


def _cordons(
    snapshot: Snapshot, shown: Mapping[str, DeviceSnapshot], ledger: str | None
) -> tuple[Mapping[str, object] | None, list[str]]:
    """The shown devices' cordons by id, or None if the ledger cannot be read; and their remarks."""
    if not may_have_cordons(ledger):
        return {}, []
    # Loading the ledger's reader would add a sixth to this command's time.
    from gpuhal.cli._ledger import cordon_remarks, read_view

    view = read_view(snapshot, ledger)
    if view.error:
        message(f"cordons cannot be shown: {view.error}")
        return None, []
    cordons = {it.id: view.cordons[it.id] for it in shown.values() if it.id in view.cordons}
    return cordons, cordon_remarks(view, shown)
