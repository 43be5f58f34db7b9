"""Health, and the table that gives each finding its severity and action."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen

from gpuhal.model.enums import Action, HealthState, Reason, Severity
from gpuhal.model.errors import GpuHalError, unknown_name
from gpuhal.model.frozen import FrozenDict, Record

# A finding's code to the severity, or the severity and action, that it should have instead.
HealthOverrides = Mapping[str, str | tuple[str, str]]


@frozen(eq=False, repr=False)
class Finding(Record):
    code: str
    severity: Severity = field(converter=Severity)
    action: Action = field(converter=Action)
    message: str

    @classmethod
    def standard(cls, code: str, detail: str = "") -> Finding:
        """The finding that the table has for `code`, with `detail` added to its message."""
        if code in FINDINGS:
            finding = FINDINGS[code]
        elif _XID_CODE.fullmatch(code):
            finding = cls(code, _WARNING, Action.INSPECT, f"Xid {code[4:]}: not in the table")
        else:
            raise unknown_name("finding", code, FINDINGS)
        return evolve(finding, message=f"{finding.message}: {detail}") if detail else finding


@frozen(eq=False, repr=False)
class Health(Record):
    state: HealthState = field(converter=HealthState)
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Health:
        """The health of a device that was examined and showed these findings."""
        found = tuple(findings)
        severities = {finding.severity for finding in found}
        if _CRITICAL in severities:
            return cls(HealthState.FAILED, found)
        return cls(HealthState.DEGRADED if _WARNING in severities else HealthState.OK, found)

    @classmethod
    def from_error(cls, error: GpuHalError) -> Health:
        """The health of a device whose examination ended in `error`."""
        code = _CODE_FOR_REASON.get(error.reason)
        if code is None:
            return cls(HealthState.UNKNOWN)
        return cls.of([Finding.standard(code, error.detail)])

    def with_overrides(self, overrides: HealthOverrides) -> Health:
        """This health, judged by a scheduler's own table."""
        verdicts = parse_overrides(overrides)
        if not any(finding.code in verdicts for finding in self.findings):
            return self
        judged = []
        for finding in self.findings:
            severity, action = verdicts.get(finding.code, (finding.severity, None))
            judged.append(evolve(finding, severity=severity, action=action or finding.action))
        return Health.of(judged)


def parse_overrides(overrides: HealthOverrides) -> dict[str, tuple[Severity, Action | None]]:
    verdicts = {}
    for code, verdict in overrides.items():
        if "." not in code:  # a plugin's own codes carry its prefix and are not in the table
            Finding.standard(code)
        severity, action = (verdict, None) if isinstance(verdict, str) else verdict
        verdicts[code] = Severity(severity), None if action is None else Action(action)
    return verdicts


_XID_CODE = re.compile(r"xid_[0-9]+")
_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL

_CODE_FOR_REASON = {
    Reason.DEVICE_LOST: "device_lost",
    Reason.TIMEOUT: "unresponsive",
    Reason.DRIVER_ERROR: "unreadable",
    Reason.INVALID: "unreadable",
}

_CONDITIONS = (
    ("device_lost", _CRITICAL, Action.REBOOT, "The device is lost"),
    ("unresponsive", _CRITICAL, Action.DRAIN, "The driver does not answer"),
    ("unreadable", _CRITICAL, Action.DRAIN, "The device cannot be read"),
    ("reset_required", _CRITICAL, Action.RESET, "The driver asks for a reset"),
    ("reboot_required", _CRITICAL, Action.REBOOT, "The driver asks for a reboot"),
    ("hardware_fault", _CRITICAL, Action.DRAIN, "The device reports a hardware fault"),
    ("ecc_corrected", _INFO, Action.MONITOR, "Memory errors were corrected"),
    ("ecc_uncorrected", _CRITICAL, Action.RESET, "Memory errors could not be corrected"),
    ("ecc_mode_pending", _INFO, Action.RESET, "A change of ECC mode waits for a reset"),
    ("rows_remapped", _INFO, Action.MONITOR, "Memory rows were replaced by spares"),
    ("row_remap_pending", _WARNING, Action.RESET, "A row remapping waits for a reset"),
    ("row_remap_failed", _CRITICAL, Action.DRAIN, "A memory row could not be remapped"),
    ("pages_retired", _INFO, Action.MONITOR, "Memory pages were retired"),
    ("page_retirement_pending", _WARNING, Action.RESET, "A page retirement waits for a reset"),
    ("thermal_slowdown", _WARNING, Action.INSPECT, "Clocks are lowered because of heat"),
    ("power_brake", _WARNING, Action.INSPECT, "The power supply has applied its brake"),
    ("hardware_slowdown", _WARNING, Action.INSPECT, "The hardware has lowered its clocks"),
    ("pcie_narrow", _INFO, Action.INSPECT, "The PCIe link is narrower than it can be"),
    ("link_down", _WARNING, Action.INSPECT, "A direct link is down"),
)

_XIDS = (
    ((13,), _INFO, Action.RESTART_JOB, "a job caused an engine exception"),
    ((31,), _INFO, Action.RESTART_JOB, "a job caused a page fault"),
    ((32, 69), _INFO, Action.RESTART_JOB, "a job sent a bad command"),
    ((8,), _INFO, Action.RESTART_JOB, "a channel stalled"),
    ((68,), _INFO, Action.RESTART_JOB, "the video decoder faulted"),
    ((43,), _INFO, Action.NONE, "a job's channel was stopped"),
    ((45,), _INFO, Action.NONE, "clean-up after an earlier event"),
    ((94,), _INFO, Action.RESTART_JOB, "a memory error was confined to one job"),
    ((63,), _INFO, Action.MONITOR, "a memory row was remapped"),
    ((92,), _WARNING, Action.MONITOR, "many memory errors were corrected"),
    ((48,), _CRITICAL, Action.RESET, "a double-bit memory error"),
    ((64,), _CRITICAL, Action.RESET, "a row remapping failed"),
    ((95, 140), _CRITICAL, Action.RESET, "a memory error was not contained"),
    ((74, 144, 149), _WARNING, Action.DRAIN, "a direct link had errors"),
    ((62, 119, 120, 143), _CRITICAL, Action.RESET, "the firmware failed"),
    ((109,), _WARNING, Action.RESET, "a context switch timed out"),
    ((79,), _CRITICAL, Action.REBOOT, "the device fell off the bus"),
    ((154,), _WARNING, Action.INSPECT, "the driver's recovery advice changed"),
)

FINDINGS: Mapping[str, Finding] = FrozenDict(
    {row[0]: Finding(*row) for row in _CONDITIONS}
    | {
        f"xid_{xid}": Finding(f"xid_{xid}", severity, action, f"Xid {xid}: {meaning}")
        for xids, severity, action, meaning in _XIDS
        for xid in xids
    }
)
