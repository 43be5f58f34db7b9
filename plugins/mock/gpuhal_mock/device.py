"""A simulated chip, or one of its slices, as a plugin's device."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gpuhal import DeviceInfo, Finding, Health, NotSupported, Process, sdk
from gpuhal_mock.chip import Chip
from gpuhal_mock.details import FACTS
from gpuhal_mock.events import SimulatedEvents
from gpuhal_mock.machine import Machine
from gpuhal_mock.parts import SimulatedClock, SimulatedMemory, SimulatedTopology
from gpuhal_mock.readings import deny_parent
from gpuhal_mock.runtime import SimulatedRuntime
from gpuhal_mock.sensors import Sensors
from gpuhal_mock.settings import setting_table

T = TypeVar("T")

_OF_A_SLICE_TOO = frozenset({"affinity", "processes"})
_FACTS_OF_A_SLICE = ("architecture", "brand", "compute_capability", "cuda_version")


class SimulatedDevice(sdk.BaseDevice):
    def __init__(self, machine: Machine, chip: Chip, partition: int | None = None) -> None:
        super().__init__()
        self.machine, self.chip, self.partition = machine, chip, partition
        self.metrics = sdk.ReadTable(self.rows, clock=machine.time)
        self.clock = SimulatedClock(self)
        self.memory = SimulatedMemory(self, shared=chip.model.has("shared_memory"))
        self.topology = SimulatedTopology(self)
        self._slices: list[SimulatedDevice] = []
        if partition is None:
            self._slices = [
                _SimulatedSlice(self, position) for position in range(len(chip.seat.slices))
            ]
            self.events = SimulatedEvents(self) if chip.model.has("events") else None
            self.settings = setting_table(self)
        self._runtime = None
        if chip.model.has("runtime") and not self._slices:
            self.runtime = self._runtime = SimulatedRuntime(
                self._reserve, self._release, lambda: self.reach("runtime"), chip.model.vendor
            )

    def call(self, part: str, read: Callable[[Chip], T], feature: str | None = None) -> T:
        """Read the chip as a call to this part of a driver would. It needs the `feature`."""

        def supported_read(chip: Chip) -> T:
            applies = self.partition is None or feature in _OF_A_SLICE_TOO
            if feature and not (applies and chip.model.has(feature)):
                raise NotSupported(f"this device does not report its {feature.replace('_', ' ')}")
            return read(chip)

        return self.machine.call(self.chip, part, supported_read)

    def reach(self, part: str, feature: str | None = None) -> Chip:
        """The chip, once a call has got past its faults. Use only what never changes."""
        return self.call(part, lambda chip: chip, feature)

    def entry(self, kind: str, **options: object) -> dict[str, object]:
        where = {} if self.partition is None else {"partition": self.partition}
        return {"kind": kind, "device": self.chip.seat.index, **where, **options}

    def change(self, part: str, kind: str, **options: object) -> None:
        self.call(part, lambda _: self.machine.submit(self.entry(kind, **options)))

    def identify(self) -> DeviceInfo:
        # No fault gets in the way, so that even a dead device says that it is simulated.
        seat, model = self.chip.seat, self.chip.model
        return DeviceInfo(
            uuid=seat.uuid,
            name=model.name,
            vendor=model.vendor,
            pci_address=seat.address,
            simulated=True,
            serial=seat.serial if model.has("serial") else None,
            driver_version=model.driver_version,
            device_file=f"{model.device_file_prefix}{seat.minor}",
        )

    def rows(self) -> Iterable[sdk.Group]:
        return [Sensors(self.machine, self.chip, self.partition)]

    def processes(self) -> Sequence[Process]:
        def read(chip: Chip) -> Sequence[Process]:
            if self.partition is None:
                deny_parent(chip)
            return chip.memory.processes(self.partition)

        return self.call("processes", read, "processes")

    def partitions(self) -> Sequence[SimulatedDevice]:
        self.reach("partitions")
        return self._slices

    def facts(self) -> Mapping[str, Callable[[], Any]]:
        names = FACTS if self.partition is None else _FACTS_OF_A_SLICE
        return {name: functools.partial(self.call, "details", FACTS[name]) for name in names}

    def findings(self) -> Iterable[Finding]:
        return self.call("metrics", lambda chip: list(_findings(chip)))

    def close(self) -> None:
        for each in self._slices:
            each.close()
        if self._runtime is not None:
            self._runtime.close()

    def _reserve(self, size_bytes: int) -> None:
        # No device holds more than this, and the refusal is the same.
        self.change("runtime", "allocate", pid=os.getpid(), bytes=min(size_bytes, 1 << 62))

    def _release(self, size_bytes: int) -> None:
        self.machine.post(self.entry("allocate", pid=os.getpid(), bytes=-size_bytes))


class _SimulatedSlice(SimulatedDevice):
    def __init__(self, parent: SimulatedDevice, position: int) -> None:
        super().__init__(parent.machine, parent.chip, position)
        self._parent = parent
        self._slice = parent.chip.seat.slices[position]

    def identify(self) -> DeviceInfo:
        model = self.chip.model
        return DeviceInfo(
            uuid=self._slice.uuid,
            name=f"{model.name} MIG {self._slice.profile}",
            vendor=model.vendor,
            pci_address=self.chip.seat.address,
            simulated=True,
            driver_version=model.driver_version,
            partition_profile=self._slice.profile,
        )

    def health(self) -> Health:
        return self._parent.health()


def _findings(chip: Chip) -> Iterator[Finding]:
    if down := len(chip.seat.ports) - len(chip.links_up):
        yield Finding.standard("link_down", f"{down} of {len(chip.seat.ports)}")
    if chip.pending.get("ecc_mode") not in (None, chip.setting("ecc_mode")):
        yield Finding.standard("ecc_mode_pending")
    if chip.model.vendor == "iluvatar" and chip.is_too_hot():
        yield Finding("iluvatar.over_temperature", "critical", "inspect", "It is too hot")
