"""A device as programs see it, the same in-process and isolated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from attrs import evolve

from gpuhal.host.parts import (
    HostedClock,
    HostedEvents,
    HostedMemory,
    HostedMetrics,
    HostedTopology,
    Part,
    known_names,
)
from gpuhal.host.plugin import Plugin
from gpuhal.host.requests import Ref
from gpuhal.host.runtime import HostedRuntime
from gpuhal.host.sampling import nothing_read
from gpuhal.host.session import partition_key
from gpuhal.host.settings import HostedSettings
from gpuhal.model.details import DETAILS
from gpuhal.model.enums import Capability
from gpuhal.model.errors import Closed, GpuHalError
from gpuhal.model.health import Health
from gpuhal.model.records import DeviceInfo, Process
from gpuhal.model.sample import Details
from gpuhal.model.snapshot import DeviceSnapshot, identity_fields

Info = TypeVar("Info", bound=DeviceInfo)


class HostedDevice(Part):
    def __init__(
        self, plugin: Plugin, ref: Ref, info: DeviceInfo, parent: HostedDevice | None = None
    ) -> None:
        super().__init__(plugin, ref)
        self._chip = parent or self
        self._capabilities: frozenset[Capability] | None = None
        self._partitions: dict[DeviceInfo, HostedDevice] = {}
        self.info = info
        self.clock = HostedClock(plugin, ref)
        self.memory = HostedMemory(plugin, ref)
        self.topology = HostedTopology(self)
        self.metrics = HostedMetrics(plugin, ref)
        self.events = HostedEvents(plugin, ref)
        self.settings = HostedSettings(plugin, ref)
        self.runtime = HostedRuntime(plugin, ref)

    def __repr__(self) -> str:
        return f"<Device {self.info.index} {self.info.id!r} {self.info.name!r}>"

    @property
    def capabilities(self) -> frozenset[Capability]:
        self._plugin.gate.check()
        if self._capabilities is None:
            try:
                found = frozenset(self._call("capabilities"))
            except Closed:
                raise
            except GpuHalError:
                return frozenset()  # it can do nothing now; asked again next time
            in_process_only = {Capability.RUNTIME} if self._plugin.channel.isolated else set()
            self._capabilities = found - in_process_only
        return self._capabilities

    def processes(self) -> Sequence[Process]:
        return tuple(self._call("processes"))

    def health(self) -> Health:
        worker = self._plugin.channel.restarts
        try:
            health = self._call("health")
        except Closed:
            raise
        except GpuHalError as error:
            health = Health.from_error(error)
        return self._plugin.judge(self._ref, health, worker)

    def partitions(self) -> Sequence[HostedDevice]:
        found = {}
        for position, reported in enumerate(self._call("partitions")):
            info = self._as_partition(reported, position)
            ref = self._ref._replace(id=info.id, partition=partition_key(reported, position))
            found[info] = self._partitions.get(info) or HostedDevice(self._plugin, ref, info, self)
        self._partitions = found
        return tuple(found.values())

    def details(self, names: Iterable[str] | None = None) -> Details:
        if names is not None:
            names = names if isinstance(names, str) else tuple(names)
            prefixed = dict.fromkeys(name for name in names if "." in name)
            names = known_names("detail", names, {**DETAILS, **prefixed})
        return cast(Details, self._call("details", names))

    def _as_partition(self, reported: Info, position: int) -> Info:
        parent = self.info
        # Where the parent's UUID is a repeat, as with one profile opened twice, so is the slice's.
        distinct = parent.uuid in (None, parent.id)
        return evolve(
            reported,
            id=(distinct and (reported.id or reported.uuid)) or f"{parent.id}/{position}",
            vendor=parent.vendor,
            plugin=parent.plugin,
            index=parent.index,
            parent_id=parent.id,
            simulated=parent.simulated or reported.simulated,
        )

    def _in_snapshot(
        self, read: DeviceSnapshot | GpuHalError, names: Sequence[str], worker: int
    ) -> DeviceSnapshot:
        """What the plugin read, or the error in its place, under this device's identity."""
        if isinstance(read, GpuHalError):
            missing = nothing_read(names, read).missing
            read = DeviceSnapshot(missing=missing, health=Health.from_error(read))
        partitions = []
        for position, reported in enumerate(read.partitions):
            each = self._as_partition(reported, position)
            health = self._plugin.judge(self._ref._replace(id=each.id), each.health, worker)
            partitions.append(evolve(each, health=health))
        return evolve(
            read,
            **identity_fields(self.info),
            health=self._plugin.judge(self._ref, read.health, worker),
            partitions=tuple(partitions),
        )
