"""Checks that what a plugin returns has the promised shape, before a program sees it."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve

from gpuhal.model import codec
from gpuhal.model.enums import Capability, EventKind, PeerAccess, Reason, ThrottleReason
from gpuhal.model.errors import DriverError, InvalidReading
from gpuhal.model.health import Health
from gpuhal.model.metrics import METRICS
from gpuhal.model.records import (
    Affinity,
    Board,
    DeviceInfo,
    ErrorCounts,
    Event,
    Link,
    MemoryUsage,
    Process,
    RemappedRows,
    RetiredPages,
)
from gpuhal.model.sample import Details, Missing
from gpuhal.model.settings import Choices, SettingState
from gpuhal.sdk.values import plausible

Check = Callable[[Any], Any]


def _a(kind: type) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"expected {kind.__name__}, found {reprlib.repr(value)}")
        return value

    return check


def _record(kind: type) -> Check:
    """A record whose fields have their declared types too, so that a snapshot of it reads back."""
    is_one = _a(kind)
    return lambda value: codec.decode(kind, codec.encode(is_one(value)), kind.__name__)


def _each(collect: Callable[[Any], Any], check: Check) -> Check:
    return lambda values: collect(map(check, values))


def _hertz(value: Any) -> int:
    return round(plausible(value, METRICS["clock_sm_hertz"]))


def _memory_usage(value: Any) -> MemoryUsage:
    usage: MemoryUsage = _record(MemoryUsage)(value)
    for part in ("total", "used", "free", "reserved"):
        if (size := getattr(usage, f"{part}_bytes")) is not None:
            plausible(size, METRICS[f"memory_{part}_bytes"])
    return usage


def _process(value: Any) -> Process:
    process: Process = _record(Process)(value)
    try:
        plausible(process.memory_bytes or 0, METRICS["memory_used_bytes"])
    except InvalidReading:
        return evolve(process, memory_bytes=None)
    return process


def _details(value: Any) -> Details:
    """One fact that JSON cannot hold costs that fact alone."""
    import json

    values, missing = {}, dict(_a(Details)(value).missing)
    for name, fact in value.items():
        try:
            json.dumps(fact, allow_nan=False)
            values[name] = fact
        except (TypeError, ValueError) as error:
            missing[name] = Missing(Reason.DRIVER_ERROR, f"the result is not plain data: {error}")
    return Details(values, missing)


def _text_mapping(value: Any) -> dict[str, str]:
    return {_a(str)(key): _a(str)(item) for key, item in _a(Mapping)(value).items()}


_NAMES = _each(frozenset, _a(str))

_CHECKS: dict[str, Check] = {
    "identify": _record(DeviceInfo),
    "capabilities": _each(frozenset, Capability),
    "environment": _text_mapping,
    "processes": _each(tuple, _process),
    "health": _record(Health),
    "details": _details,
    "clock.current_hertz": _hertz,
    "clock.max_hertz": _hertz,
    "clock.supported_hertz": _each(tuple, _hertz),
    "clock.throttle_reasons": _each(frozenset, ThrottleReason),
    "memory.usage": _memory_usage,
    "memory.error_counts": _record(ErrorCounts),
    "memory.retired_pages": _record(RetiredPages),
    "memory.remapped_rows": _record(RemappedRows),
    "topology.link": _record(Link),
    "topology.peer_access": _each(frozenset, PeerAccess),
    "topology.affinity": _a(Affinity),
    "topology.board": _record(Board),
    "metrics.supported": _NAMES,
    "events.supported": _each(frozenset, EventKind),
    "events.wait": lambda event: None if event is None else _record(Event)(event),
    "settings.supported": _NAMES,
    "settings.actions": _NAMES,
    "settings.get": _a(SettingState),
    "settings.choices": _a(Choices),
}


def checked(operation: str, result: Any) -> Any:
    try:
        return _CHECKS[operation](result) if operation in _CHECKS else result
    except (TypeError, ValueError) as error:
        raise DriverError(f"the plugin's {operation} gave a wrong result: {error}") from None
