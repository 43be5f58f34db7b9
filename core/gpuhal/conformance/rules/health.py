"""Health and events."""

from __future__ import annotations

import time
from functools import partial
from itertools import islice

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.readings import listed, optional, read_one
from gpuhal.conformance.rule import expect, rule
from gpuhal.model.enums import Capability, EventKind, HealthState, Severity
from gpuhal.model.health import FINDINGS, Health
from gpuhal.protocols import Device

_WAIT_SECONDS, _LATEST_SECONDS = 0.005, 1
_EVENTS_EXAMINED = 8
_YEAR_SECONDS = 365 * 86400


def troubles(health: Health) -> str:
    return "; ".join(it.message for it in health.findings if it.severity != Severity.INFO)


@rule(
    "HLT-001",
    "The device has not failed.",
    cause="the card needs the action that `gpuhal health` names",
)
def has_not_failed(device: Device, bench: Bench) -> str:
    health = device.health()
    expect(health.state != HealthState.FAILED, "a working device", troubles(health) or "failed")
    # A sound card that is busy or badly cooled can be degraded; EXP-007 is stricter.
    return f"degraded: {troubles(health)}" if health.state == HealthState.DEGRADED else ""


@rule(
    "HLT-002",
    "The health state follows from the findings, whose codes are standard or prefixed.",
    cause="a Health that is built by hand: use Health.of(findings)",
)
def state_follows_findings(device: Device, bench: Bench) -> None:
    health = device.health()
    if health.findings or health.state != HealthState.UNKNOWN:
        state = Health.of(health.findings).state
        codes = listed(finding.code for finding in health.findings) or "no findings"
        expect(health.state == state, f"the state {state}, given {codes}", health.state)
    for code in (finding.code for finding in health.findings):
        known = code in FINDINGS or code.startswith("xid_") or "." in code
        cause = "the plugin's own findings need its prefix"
        expect(known, "a code from gpuhal.FINDINGS", repr(code), cause)


@rule(
    "HLT-003",
    "A device that reports uncorrected errors or a failed row remapping is not called healthy.",
    cause="health() does not look at what the device's own parts report",
    scope="chip",
)
def health_sees_damage(device: Device, bench: Bench) -> None:
    counts, rows = optional(device.memory.error_counts), optional(device.memory.remapped_rows)
    uncorrected = counts.uncorrected if counts else read_one(device, "ecc_uncorrected_count")
    damage = [f"{uncorrected} uncorrected errors"] if uncorrected else []
    damage += ["a failed row remapping"] if rows and rows.failed else []
    state = device.health().state
    noticed = state in (HealthState.DEGRADED, HealthState.FAILED)
    expect(noticed or not damage, f"degraded or failed, given {listed(damage)}", state)


@rule(
    "EVT-001",
    "A wait for events returns when its time is up.",
    cause="the timeout is ignored, or given to the driver in the wrong unit",
    needs=Capability.EVENTS,
    tries=3,  # a loaded machine can be late
)
def waiting_ends(device: Device, bench: Bench) -> None:
    first = device.events.wait(0)  # the first wait may have to register
    start = time.monotonic()
    second = device.events.wait(_WAIT_SECONDS)
    took = time.monotonic() - start
    bench.events_taken.setdefault(device.info.id, []).extend(filter(None, (first, second)))
    expect(took < _LATEST_SECONDS, f"a wait of {_WAIT_SECONDS} s", f"{took:.1f} s")


@rule(
    "EVT-002",
    "An event is of a listed kind and has a time; an Xid has a code; acknowledging succeeds.",
    cause="a driver's unfilled event record is passed on, or its time has another unit",
    scope="chip",
    needs=Capability.EVENTS,
)
def events_are_whole(device: Device, bench: Bench) -> str:
    # On another host, so that no Xid is forgotten before the rules on health have seen it.
    events = bench.second_host.devices[device.info.index].events
    kinds, found = events.supported(), list(bench.events_taken.get(device.info.id, ()))
    for queue in (device.events, events):  # some drivers give each event to only one reader
        found += islice(iter(partial(queue.wait, 0), None), _EVENTS_EXAMINED)
    for event in found:
        expect(event.kind in kinds, f"an event among {listed(sorted(kinds))}", event.kind)
        expect(event.kind != EventKind.XID or event.code, "an Xid with its code", event.code)
        recent = device.info.simulated or abs(event.time - time.time()) < _YEAR_SECONDS
        expect(recent, "a time in seconds since the Unix epoch", event.time)
    events.acknowledge()
    return "" if found else "no event came, so none was examined"
