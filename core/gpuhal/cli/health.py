"""Check the devices. Exits 1 if a device or a plugin has failed, so it serves as a node check."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuhal.cli import _host, _pace
from gpuhal.cli._output import message, note, print_json, printable, table, verdict
from gpuhal.host.node_check import node_problems
from gpuhal.model.enums import Action, Severity
from gpuhal.model.errors import PluginError, unknown_name
from gpuhal.model.health import FINDINGS, Finding, Health, HealthOverrides
from gpuhal.model.records import PluginStatus
from gpuhal.model.snapshot import DeviceSnapshot


def configure(parser: argparse.ArgumentParser) -> None:
    _host.add_common_options(parser)
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also fail for a degraded or unknown device, and for no device at all",
    )
    parser.add_argument(
        "--expect",
        type=_pace.count,
        metavar="COUNT",
        help="fail unless the host has exactly this many devices",
    )
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="CODE=SEVERITY[:ACTION]",
        help="judge a finding otherwise, as in pcie_narrow=critical:drain; repeatable",
    )
    parser.add_argument(
        "--findings", action="store_true", help="show the table of findings, and check nothing"
    )
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="print nothing, or one line of what is wrong"
    )


def run(arguments: argparse.Namespace) -> int:
    overrides = dict(map(_override, arguments.override))
    if arguments.findings:
        _show_findings(overrides, arguments.json)
        return 0
    try:
        plugins, devices, problems = _check(arguments, overrides)
    except PluginError as error:  # a node check wants its reason in the usual place
        message(str(error))
        plugins, devices = [error.status], {}
        problems = [f"plugin {error.status.name} {error.status.state}"]
    with contextlib.suppress(BrokenPipeError):  # the verdict stands though nobody reads it
        if arguments.json:
            healths = [{**_host.identity(it), "health": it.health} for it in devices.values()]
            report = {"passed": not problems, "problems": problems}
            print_json({**report, "plugins": plugins, "devices": healths})
        elif devices and not arguments.quiet:
            _show(devices)
            outcome = f"Did not pass: {'; '.join(problems)}." if problems else "Passed."
            note(outcome, _host.simulated_note(devices.values()))
        elif problems:
            print(printable("; ".join(problems)))
    return 1 if problems else 0


def _check(
    arguments: argparse.Namespace, overrides: HealthOverrides
) -> tuple[Sequence[PluginStatus], Mapping[str, DeviceSnapshot], list[str]]:
    with _host.open_from(arguments, overrides=overrides) as host:
        if not arguments.quiet:
            _host.explain_absences(host)
        chosen = _host.chosen_devices(host, _host.device_keys(arguments))
        snapshot = host.snapshot([])
    devices = _host.labelled(snapshot, chosen)
    problems = node_problems(snapshot, devices, strict=arguments.strict, expect=arguments.expect)
    return snapshot.plugins, devices, problems


def _override(text: str) -> tuple[str, str | tuple[str, str]]:
    code, equals, judgement = text.partition("=")
    severity, colon, action = judgement.partition(":")
    if not equals:
        raise ValueError(f"an override is CODE=SEVERITY or CODE=SEVERITY:ACTION, not {text!r}")
    if severity not in set(Severity):
        raise unknown_name("severity", severity, Severity)
    if colon and action not in set(Action):
        raise unknown_name("action", action, Action)
    return code, (severity, action) if colon else severity


def _finding_rows(findings: Iterable[Finding]) -> Iterator[tuple[object, ...]]:
    return ((it.code, verdict(it.severity), it.action, it.message) for it in findings)


def _show(devices: Mapping[str, DeviceSnapshot]) -> None:
    states = [
        (label, it.name, it.pci_address, verdict(it.health.state)) for label, it in devices.items()
    ]
    print(table(["GPU", "NAME", "PCI ADDRESS", "HEALTH"], states))
    findings = [
        (label, *row) for label, it in devices.items() for row in _finding_rows(it.health.findings)
    ]
    if findings:
        print()
        print(table(["GPU", "FINDING", "SEVERITY", "ACTION", "MESSAGE"], findings, prose=True))


def _show_findings(overrides: HealthOverrides, as_json: bool) -> None:
    codes = {**FINDINGS, **{code: None for code in overrides if "." not in code}}
    findings = Health.of(map(Finding.standard, codes)).with_overrides(overrides).findings
    if as_json:
        print_json({"findings": findings})
    else:
        headers = ["FINDING", "SEVERITY", "ACTION", "MESSAGE"]
        print(table(headers, _finding_rows(findings), prose=True))
