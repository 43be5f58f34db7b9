"""What can happen to a machine. Profiles, tests and timeline files share this one vocabulary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from gpuhal import SETTINGS
from gpuhal_mock import checks
from gpuhal_mock.checks import Check, Mistake, list_of, number, one_of, text, under, whole
from gpuhal_mock.layout import MOST_DEVICES, Seat
from gpuhal_mock.workloads import WORKLOADS

LONGEST_SECONDS = 10**8  # about three years, in which no counter leaves its plausible range
FIRST_PID = 4_000_000  # valid on Linux, and high enough to be seldom in use

SECONDS = number(0, LONGEST_SECONDS)
_COUNT, _PID, _PARTITION = whole(0, 10**9), whole(1, 2**31 - 1), whole(0, 6)
_PARTS = "clock details events memory metrics partitions processes runtime settings topology writes"
_ONLY = {"only": one_of("part", _PARTS.split())}
_ONLY_OR_OPEN = {"only": one_of("part", [*_PARTS.split(), "open"])}


def _setting_value(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


# For each kind of change, the keys that it takes.
FAULTS: Mapping[str, Mapping[str, Check]] = {
    "lose": {},
    "hang": _ONLY_OR_OPEN,
    "crash": _ONLY_OR_OPEN,
    "deny": _ONLY,
    "xid": {"code": whole(1, 999)},
    "ecc": {"corrected": _COUNT, "uncorrected": _COUNT},
    "overheat": {"celsius": number(40, 150)},
    "power_brake": {},
    "drop_link": {"link": whole(0, 17)},
    "narrow_pcie": {"lanes": whole(1, 32)},
}
_KINDS: Mapping[str, Mapping[str, Check]] = {
    **FAULTS,
    "load": {
        "ratio": number(0, 1),
        "workload": one_of("workload", WORKLOADS),
        "partition": _PARTITION,
    },
    "process": {
        "pid": _PID,
        "name": text,
        "memory_bytes": whole(0, 1 << 46),
        "partition": _PARTITION,
    },
    "end_process": {"pid": _PID},
    "allocate": {"pid": _PID, "bytes": whole(-(1 << 62), 1 << 62), "partition": _PARTITION},
    "recover": {},
    "reset": {},
    "set": {"name": one_of("setting", SETTINGS), "value": _setting_value},
    "clear_ecc": {"lifetime": checks.switch},
    "bookmark": {"name": text, "position": _COUNT},
    "advance": {"seconds": SECONDS},
}
_REQUIRED = {
    "xid": ("code",),
    "narrow_pcie": ("lanes",),
    "process": ("pid", "memory_bytes"),
    "end_process": ("pid",),
    "allocate": ("pid", "bytes"),
    "set": ("name",),
    "bookmark": ("name", "position"),
    "advance": ("seconds",),
}
_NEEDS = {"xid": "events", "ecc": "ecc"}


@frozen(eq=False)
class Change:
    """Times are seconds since the machine started."""

    kind: str
    devices: Sequence[int]
    at: float
    until: float | None
    options: Mapping[str, Any]

    @property
    def partition(self) -> int | None:
        return self.options.get("partition")


def _devices(count: int) -> Check:
    def one(value: Any) -> int:
        if type(value) is not int or not 0 <= value < count:
            raise Mistake(f"this machine has devices 0 to {count - 1}, not {value!r:.40}")
        return value

    def check(value: Any) -> Sequence[int]:
        if value == "all":
            return range(count)
        if isinstance(value, list):
            return tuple(dict.fromkeys(list_of(one, MOST_DEVICES, 1)(value)))
        return (one(value),)

    return check


def parse_change(entry: Mapping[str, Any], seats: Sequence[Seat]) -> Change:
    with under("kind"):
        kind = one_of("kind", _KINDS)(entry.get("kind"))
    moment = number(0, 10 * LONGEST_SECONDS)
    common = {"kind": text, "device": _devices(len(seats)), "at": moment, "until": moment}
    keys = checks.table(entry, {**common, **_KINDS[kind]}, ("device", *_REQUIRED.get(kind, ())))
    change = Change(
        keys.pop("kind"), keys.pop("device"), keys.pop("at", 0), keys.pop("until", None), keys
    )
    if change.until is not None and change.until <= change.at:
        raise Mistake(f"expected a time after the start, which is at {change.at:g}", "until")
    if kind == "ecc" and not any(keys.values()):
        raise Mistake("expected a count of corrected or of uncorrected errors", "corrected")
    if kind != "advance":
        for index in change.devices:
            _check_hardware(change, seats[index])
    return change


def _check_hardware(change: Change, seat: Seat) -> None:
    kind, options, model, who = change.kind, change.options, seat.model, f"device {seat.index}"
    if kind in _NEEDS and not model.has(_NEEDS[kind]):
        raise Mistake(f"{who} has no {_NEEDS[kind]} feature", "device")
    if kind == "drop_link" and options.get("link", 0) >= len(seat.ports):
        raise Mistake(f"{who} has {len(seat.ports)} direct links", "link")
    if options.get("lanes", 0) >= model.pcie_lanes:
        raise Mistake(f"expected fewer than the {model.pcie_lanes} that {who} has", "lanes")
    if options.get("celsius", 0) >= model.shutdown_celsius:
        cause = f"{who} turns itself off at {model.shutdown_celsius}: lose it instead"
        raise Mistake(cause, "celsius")
    if change.partition is not None and change.partition >= len(seat.slices):
        raise Mistake(f"{who} has {len(seat.slices)} partitions", "partition")
    if kind == "process" and seat.slices and change.partition is None:
        raise Mistake(f"{who} is partitioned, so a process runs on one slice", "partition")
