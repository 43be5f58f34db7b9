"""Judges a device by what its own parts report, so that every vendor is judged alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from gpuhal.model.enums import HealthState, Reason, ThrottleReason
from gpuhal.model.errors import DeviceLost, DeviceTimeout, GpuHalError
from gpuhal.model.health import Finding, Health
from gpuhal.model.sample import Sample

if TYPE_CHECKING:
    from gpuhal.sdk.device import BaseDevice

_VITAL_SIGNS = ("memory_used_bytes", "temperature_celsius", "power_watts", "utilization_ratio")
_COUNTS = ("ecc_corrected_count", "ecc_uncorrected_count")
_WIDTHS = ("pcie_width_lanes", "pcie_max_width_lanes")

_SLOWDOWNS = {
    ThrottleReason.SOFTWARE_THERMAL: "thermal_slowdown",
    ThrottleReason.HARDWARE_THERMAL: "thermal_slowdown",
    ThrottleReason.POWER_BRAKE: "power_brake",
}


def assess(device: BaseDevice) -> Health:
    sample = device.metrics.read(_VITAL_SIGNS + _COUNTS + _WIDTHS)
    findings = [*_silence(sample), *_from_metrics(sample)]
    checks: tuple[Callable[[BaseDevice], Iterable[Finding]], ...]
    checks = _xids, _slowdowns, _remapped_rows, _retired_pages, type(device).findings
    for check in checks:
        try:
            for finding in check(device):
                findings.append(finding)
        except (DeviceLost, DeviceTimeout) as error:
            found = Health.from_error(error).findings
            findings += [new for new in found if all(old.code != new.code for old in findings)]
        except GpuHalError:
            continue  # one check that is unsupported or forbidden says nothing of the device
    return Health.of(findings) if findings or sample else Health(HealthState.UNKNOWN)


def _silence(sample: Sample) -> Iterable[Finding]:
    """A device fails if it is lost or stuck, or if errors are all that it gives."""
    reasons = {missing.reason: missing for missing in sample.missing.values()}
    alive = any(name in sample for name in _VITAL_SIGNS)
    for reason in (Reason.DEVICE_LOST, Reason.TIMEOUT, *([] if alive else [Reason.DRIVER_ERROR])):
        if reason in reasons:
            return Health.from_error(reasons[reason].to_error()).findings
    return ()


def _from_metrics(sample: Sample) -> Iterator[Finding]:
    for name in _COUNTS:
        if sample.get(name):
            yield Finding.standard(name.removesuffix("_count"), f"{sample[name]:.0f}")
    width, widest = map(sample.get, _WIDTHS)
    if width and widest and width < widest:
        yield Finding.standard("pcie_narrow", f"x{width:.0f} of x{widest:.0f}")


def _xids(device: BaseDevice) -> Iterator[Finding]:
    for code, count in sorted(device.events.xids().items()) if device.events else ():
        yield Finding.standard(f"xid_{code}", f"{count} times" if count > 1 else "")


def _slowdowns(device: BaseDevice) -> Iterator[Finding]:
    reasons = device.clock.throttle_reasons()
    codes = {_SLOWDOWNS[reason] for reason in reasons if reason in _SLOWDOWNS}
    if not codes and ThrottleReason.HARDWARE_SLOWDOWN in reasons:
        codes = {"hardware_slowdown"}
    yield from map(Finding.standard, sorted(codes))


def _remapped_rows(device: BaseDevice) -> Iterator[Finding]:
    rows = device.memory.remapped_rows()
    if rows.failed:
        yield Finding.standard("row_remap_failed")
    if rows.pending:
        yield Finding.standard("row_remap_pending")
    if rows.corrected or rows.uncorrected:
        yield Finding.standard("rows_remapped", str(rows.corrected + rows.uncorrected))


def _retired_pages(device: BaseDevice) -> Iterator[Finding]:
    pages = device.memory.retired_pages()
    if pages.pending:
        yield Finding.standard("page_retirement_pending")
    if pages.corrected or pages.uncorrected:
        yield Finding.standard("pages_retired", str(pages.corrected + pages.uncorrected))
