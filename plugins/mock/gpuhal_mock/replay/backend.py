"""Gives a recording back through the ordinary API. Its values stand still."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from attrs import evolve

from gpuhal import (
    METRICS,
    Affinity,
    Board,
    DeviceInfo,
    DeviceSnapshot,
    ErrorCounts,
    Finding,
    Health,
    Link,
    LinkPath,
    MetricSpec,
    Missing,
    Process,
    Reason,
    RemappedRows,
    RetiredPages,
    Sample,
    ThrottleReason,
)
from gpuhal.sdk import BaseBackend, BaseDevice, Row, SysfsTopology, TableClock, TableMemory
from gpuhal_mock.confinement import confinement
from gpuhal_mock.replay.recording import NOT_RECORDED, RecordedDevice, Recording, required


class ReplayBackend(BaseBackend):
    def __init__(self, recording: Recording, paths: Sequence[str]) -> None:
        notes = [f"replay of {recording.kind} from {' and '.join(paths)}", *recording.notes]
        values = _recorded_values(recording.devices)
        specs = {name: _cheap_spec(name, seen) for name, seen in sorted(values.items())}
        if unknown := [name for name, spec in specs.items() if spec is None]:
            notes.append(f"left out, as their units are not known: {', '.join(unknown)}")
        super().__init__(
            [ReplayDevice(each, recording, n) for n, each in enumerate(recording.devices)],
            detail="; ".join(notes),
            versions=recording.versions,
            metrics=filter(None, specs.values()),
        )

    def environment(self, devices: Sequence[Any]) -> Mapping[str, str]:
        return confinement([device.info for device in devices])


def _recorded_values(devices: Iterable[RecordedDevice]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for device in devices:
        for each in (device, *device.partitions):
            for name, value in each.snapshot.metrics.items():
                values.setdefault(name, []).append(value)
            for name in each.snapshot.missing:
                values.setdefault(name, [])
    return values


def _cheap_spec(name: str, seen: list[float]) -> MetricSpec | None:
    """Cheap, so that a new snapshot reads it again. None for a unit from a later release."""
    if name in METRICS:
        return evolve(METRICS[name], cheap=True)
    try:
        spec = MetricSpec(name, "A metric that the recording has.", cheap=True)
    except ValueError:
        return None
    # The recording plugin's own range is not known, but these values were within it.
    bounds = [spec.minimum, spec.maximum, *seen]
    return evolve(spec, minimum=min(bounds), maximum=max(bounds))


class ReplayDevice(BaseDevice):
    def __init__(
        self,
        recorded: RecordedDevice,
        recording: Recording,
        position: int,
        parent: ReplayDevice | None = None,
    ) -> None:
        super().__init__()
        self.recorded = recorded
        self.recording = recording
        self.position = position
        self._parent = parent
        self._absent = _why_absent(recorded.snapshot)
        self.metrics = _Metrics(recorded.snapshot, self._absent)
        self.clock = _Clock(self)
        self.memory = _Memory(self, shared=bool(recorded.snapshot.memory_shared))
        self.topology = _Topology(self)
        self._partitions = [
            ReplayDevice(each, recording, position, self) for each in recorded.partitions
        ]

    def identify(self) -> DeviceInfo:
        return evolve(self.recorded.snapshot.info, simulated=True)

    def rows(self) -> Iterable[Row]:
        return ()

    def processes(self) -> Sequence[Process]:
        return tuple(self.answer("processes"))

    def partitions(self) -> Sequence[BaseDevice]:
        return self._partitions

    def facts(self) -> Mapping[str, Callable[[], Any]]:
        return {name: partial(self._fact, name) for name in self.recorded.details}

    def findings(self) -> Iterable[Finding]:
        if self._parent is not None:
            return self._parent.health().findings
        return map(Finding.standard, self.recorded.codes)

    def health(self) -> Health:
        return self.recorded.snapshot.health if self.recorded.judged else super().health()

    def answer(self, call: str) -> Any:
        """What was recorded for a call, or the error that says why nothing was."""
        found = self.recorded.answers.get(call, getattr(self.recorded.snapshot, call, None))
        return required(self._absent if found is None else found)

    def _fact(self, name: str) -> Any:
        return deepcopy(required(self.recorded.details[name]))


def _why_absent(device: DeviceSnapshot) -> Missing:
    """A device that gave nothing because it was lost or stuck says so to every other call too."""
    for missing in () if device.metrics else device.missing.values():
        if missing.reason in (Reason.DEVICE_LOST, Reason.TIMEOUT):
            return missing
    return NOT_RECORDED


class _Sampler:
    def __init__(self, values: dict[str, float], missing: dict[str, Missing]) -> None:
        self._values = values
        self._missing = missing

    def read(self) -> Sample:
        return Sample(time.time(), self._values, self._missing)

    def close(self) -> None:
        """It holds nothing."""

    def __enter__(self) -> _Sampler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Metrics:
    def __init__(self, device: DeviceSnapshot, absent: Missing) -> None:
        self._values = device.metrics
        self._missing = device.missing
        self._absent = absent

    def supported(self) -> frozenset[str]:
        failing = [it for it, why in self._missing.items() if why.reason != Reason.NOT_SUPPORTED]
        return frozenset([*self._values, *failing])

    def sampler(self, names: Iterable[str]) -> _Sampler:
        values, missing = {}, {}
        for name in names:
            if name in self._values:
                values[name] = self._values[name]
            else:
                missing[name] = self._missing.get(name, self._absent)
        return _Sampler(values, missing)

    def read(self, names: Iterable[str], window_seconds: float = 0) -> Sample:
        return self.sampler(names).read()


class _Clock(TableClock):
    device: ReplayDevice

    def supported_hertz(self, domain: str) -> tuple[int, ...]:
        return tuple(self.device.answer(f"supported_{domain}_hertz"))

    def throttle_reasons(self) -> frozenset[ThrottleReason]:
        return frozenset(self.device.answer("throttle_reasons"))


class _Memory(TableMemory):
    device: ReplayDevice

    def error_counts(self, lifetime: bool = False) -> ErrorCounts:
        call = "lifetime_error_counts" if lifetime else "error_counts"
        counts: ErrorCounts | None = self.device.recorded.answers.get(call)
        return counts or super().error_counts(lifetime)

    def retired_pages(self) -> RetiredPages:
        pages: RetiredPages = self.device.answer("retired_pages")
        return pages

    def remapped_rows(self) -> RemappedRows:
        rows: RemappedRows = self.device.answer("remapped_rows")
        return rows


class _Topology(SysfsTopology):
    device: ReplayDevice

    def link(self, peer: Any) -> Link:
        link = self.device.recording.link(self.device.position, peer.position)
        board, other = self.device.recorded.snapshot.board, peer.recorded.snapshot.board
        shared = board and other and board.multi_chip and board.id == other.id
        if shared and not self.device.recorded.judged:  # a matrix shows one board as PIX or NV#
            return evolve(link, path=LinkPath.SAME_BOARD)
        return link

    def affinity(self) -> Affinity:
        affinity: Affinity = self.device.answer("affinity")
        return affinity

    def board(self) -> Board:
        board: Board = self.device.answer("board")
        return board
