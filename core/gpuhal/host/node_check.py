"""Whether a machine is fit for work."""

from __future__ import annotations

from collections.abc import Mapping

from gpuhal.model.enums import HealthState, PluginState, Severity
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot

BROKEN_STATES = (PluginState.FAILED, PluginState.INCOMPATIBLE)


def node_problems(
    snapshot: Snapshot,
    devices: Mapping[str, DeviceSnapshot],
    *,
    strict: bool = False,
    expect: int | None = None,
) -> list[str]:
    """Short reasons to keep work off the machine, judging the `devices`, which are by label.

    A broken plugin is one, since the devices that it would list cannot be vouched for.
    """
    problems = [
        f"plugin {it.name} {it.state}" for it in snapshot.plugins if it.state in BROKEN_STATES
    ]
    if expect is not None and len(snapshot.devices) != expect:
        problems.append(f"found {len(snapshot.devices)} devices, expected {expect}")
    elif strict and not snapshot.devices:
        problems.append("no devices")
    for label, device in devices.items():
        state, findings = device.health.state, device.health.findings
        if state == HealthState.FAILED or (strict and state != HealthState.OK):
            codes = ", ".join(it.code for it in findings if it.severity != Severity.INFO)
            problems.append(f"GPU {label} {state} ({codes})" if codes else f"GPU {label} {state}")
    return problems
