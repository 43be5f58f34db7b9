"""The base classes that a plugin starts from."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpuhal.model.enums import Capability
from gpuhal.model.errors import GpuHalError, NotSupported
from gpuhal.model.health import Finding, Health
from gpuhal.model.metrics import MetricSpec
from gpuhal.model.records import DeviceInfo, Link, Process
from gpuhal.model.sample import Details
from gpuhal.protocols import Clock, Memory, Metric, Runtime, Topology
from gpuhal.sdk.capabilities import probe_capabilities
from gpuhal.sdk.events import EventQueue
from gpuhal.sdk.health import assess
from gpuhal.sdk.parts import SysfsTopology, TableClock, TableMemory
from gpuhal.sdk.rows import Group, Row
from gpuhal.sdk.sampler import missing_because
from gpuhal.sdk.settings import SettingTable
from gpuhal.sdk.table import ReadTable


class BaseDevice(ABC):
    """Write `identify` and `rows`, and the rest follows. Replace a part by assigning to it.

    Leave the driver alone in `__init__`, so that one sick device cannot stop its neighbours.
    """

    __info: DeviceInfo | None = None

    def __init__(self) -> None:
        self.metrics: Metric = ReadTable(self.rows)
        self.clock: Clock = TableClock(self)
        self.memory: Memory = TableMemory(self)
        self.topology: Topology = SysfsTopology(self)
        self.events: EventQueue | None = None
        self.settings: SettingTable | None = None
        self.runtime: Runtime | None = None

    @abstractmethod
    def identify(self) -> DeviceInfo:
        """Who the device is. Leave out what cannot be read; raise only if the device is lost."""

    @abstractmethod
    def rows(self) -> Iterable[Row | Group]:
        """The device's read table."""

    def processes(self) -> Sequence[Process]:
        raise NotSupported("this device does not list its processes")

    def partitions(self) -> Sequence[BaseDevice]:
        """The slices that exist now."""
        return ()

    def facts(self) -> Mapping[str, Callable[[], Any]]:
        """What `details` gives: for each name, a function that reads it."""
        return {}

    def findings(self) -> Iterable[Finding]:
        """Health findings beyond those that follow from the device's parts."""
        return ()

    @property
    def info(self) -> DeviceInfo:
        # Not functools.cached_property: before Python 3.12 its one lock spans all devices.
        if self.__info is None:
            if not hasattr(self, "runtime"):
                raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__()")
            self.__info = self.identify()
        return self.__info

    @property
    def capabilities(self) -> frozenset[Capability]:
        return probe_capabilities(self)

    def health(self) -> Health:
        return assess(self)

    def details(self, names: Iterable[str] | None = None) -> Details:
        facts, values, missing = self.facts(), {}, {}
        for name in facts if names is None else names:
            try:
                if name not in facts or (value := facts[name]()) is None:
                    raise NotSupported("this device does not report it")
                values[name] = value
            except Exception as error:
                missing[name] = missing_because(error)
        return Details(values, missing)


class BaseBackend:
    """A plugin's devices. A job is confined by putting their UUIDs in each of `variables`.

    `detail` says what was found, and `versions` names the driver and libraries in use.
    `metrics` adds catalogue entries that are known only once the plugin is open.
    """

    def __init__(
        self,
        devices: Iterable[BaseDevice],
        *,
        variables: Sequence[str] = (),
        detail: str = "",
        versions: Mapping[str, str] | None = None,
        metrics: Iterable[MetricSpec] = (),
    ) -> None:
        self.metrics = tuple(metrics)
        self.__devices = tuple(devices)
        self.variables = variables
        self.detail = detail
        self.versions = dict(versions or {})

    def devices(self) -> Sequence[BaseDevice]:
        return self.__devices

    def environment(self, devices: Sequence[Any]) -> Mapping[str, str]:
        if not self.variables:
            raise NotSupported("this plugin has no variable that confines a job")
        uuids = [device.info.uuid for device in devices]
        if None in uuids:
            raise NotSupported("a job cannot be confined to a device that has no UUID")
        return dict.fromkeys(self.variables, ",".join(uuids))

    def links(self, devices: Sequence[Any]) -> Iterable[Link]:
        """Each pair's link, in the order of `itertools.combinations`, for a snapshot.

        Override it where the pairs can share reads.
        """
        return pairwise_links(devices)

    def close(self) -> None:
        """Release the driver. The host calls it once, with no other call under way."""


def pairwise_links(devices: Sequence[Any]) -> Iterator[Link]:
    for a, b in itertools.combinations(devices, 2):
        try:
            yield a.topology.link(b)
        except (GpuHalError, AttributeError):
            yield Link()
