"""The reading parts of a hosted device: they check arguments and pass the call on."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from attrs import evolve

from gpuhal.host.requests import Request
from gpuhal.model.enums import ClockDomain, EventKind, LinkPath, PeerAccess, ThrottleReason
from gpuhal.model.errors import NotSupported, unknown_name
from gpuhal.model.records import (
    Affinity,
    Board,
    ErrorCounts,
    Event,
    Link,
    MemoryUsage,
    RemappedRows,
    RetiredPages,
)
from gpuhal.model.sample import Sample
from gpuhal.protocols import Device, Sampler
from gpuhal.sdk import sysfs

if TYPE_CHECKING:
    from collections.abc import Mapping

    from gpuhal.host.device import HostedDevice
    from gpuhal.host.lifetime import Gate
    from gpuhal.host.plugin import Plugin
    from gpuhal.host.requests import Ref

_WAIT_SLICE_SECONDS = 0.1  # so that closing, Ctrl-C and timeouts all reach a waiter


def known_names(
    kind: str, names: Iterable[str], catalogue: Mapping[str, object]
) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"give a list of {kind} names, such as [{names!r}]")
    unique = tuple(dict.fromkeys(names))
    for name in unique:
        if name not in catalogue:
            raise unknown_name(kind, name, catalogue)
    return unique


def check_seconds(name: str, seconds: float) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}")


def check_timeout(timeout: float) -> None:
    check_seconds("timeout", timeout)
    if not timeout:
        raise ValueError("timeout must be more than 0 seconds")


def hosted_by(gate: Gate, device: object) -> HostedDevice:
    """The device, if it belongs to the open host that has this gate."""
    gate.check()
    if not (isinstance(device, Part) and device._plugin.gate is gate and hasattr(device, "info")):
        raise ValueError(f"{device!r} is not a device of this host")
    return cast("HostedDevice", device)


def same_plugin(a: Device, b: Device) -> bool:
    """Whether one backend serves both; the name alone does not say, as a plugin can open twice."""
    return cast(Part, a)._plugin is cast(Part, b)._plugin


class Part:
    def __init__(self, plugin: Plugin, ref: Ref) -> None:
        self._plugin = plugin
        self._ref = ref

    def _call(self, operation: str, *arguments: object) -> Any:
        self._plugin.gate.check()
        return self._plugin.channel.call(Request(self._ref, operation, arguments))


class HostedClock(Part):
    def current_hertz(self, domain: str) -> int:
        return cast(int, self._call("clock.current_hertz", self._domain(domain)))

    def max_hertz(self, domain: str) -> int:
        return cast(int, self._call("clock.max_hertz", self._domain(domain)))

    def supported_hertz(self, domain: str) -> tuple[int, ...]:
        return tuple(self._call("clock.supported_hertz", self._domain(domain)))

    def throttle_reasons(self) -> frozenset[ThrottleReason]:
        return frozenset(self._call("clock.throttle_reasons"))

    @staticmethod
    def _domain(name: str) -> ClockDomain:
        try:
            return ClockDomain(name)
        except ValueError:
            raise unknown_name("clock domain", name, ClockDomain) from None


class HostedMemory(Part):
    def usage(self) -> MemoryUsage:
        return cast(MemoryUsage, self._call("memory.usage"))

    def error_counts(self, lifetime: bool = False) -> ErrorCounts:
        return cast(ErrorCounts, self._call("memory.error_counts", lifetime))

    def retired_pages(self) -> RetiredPages:
        return cast(RetiredPages, self._call("memory.retired_pages"))

    def remapped_rows(self) -> RemappedRows:
        return cast(RemappedRows, self._call("memory.remapped_rows"))


def link_from_sysfs(a: HostedDevice, b: HostedDevice) -> Link:
    """What can be said of a pair without a plugin. Direct links never join two vendors."""
    first, second = a.info, b.info
    path = LinkPath.UNKNOWN
    if not (first.simulated or second.simulated):
        path = sysfs.path_between(first.pci_address, second.pci_address)
    direct_links = None if first.vendor == second.vendor else 0
    return Link(a=first.id, b=second.id, path=path, direct_links=direct_links)


class HostedTopology(Part):
    def __init__(self, device: HostedDevice) -> None:
        super().__init__(device._plugin, device._ref)
        self._device = device

    def link(self, peer: Device) -> Link:
        other = hosted_by(self._plugin.gate, peer)
        a, b = self._device._chip, other._chip
        if a is b:
            link = Link(path=LinkPath.SAME_BOARD, direct_links=0)
        elif a._plugin is b._plugin:
            link = a._call("topology.link", b._ref)
        else:
            link = link_from_sysfs(a, b)
        return evolve(link, a=self._ref.id, b=other._ref.id)

    def peer_access(self, peer: Device) -> frozenset[PeerAccess]:
        other = hosted_by(self._plugin.gate, peer)
        if other._plugin is not self._plugin:
            raise NotSupported("no driver knows both devices", device=self._ref.id)
        return frozenset(self._call("topology.peer_access", other._ref))

    def affinity(self) -> Affinity:
        return cast(Affinity, self._call("topology.affinity"))

    def board(self) -> Board:
        return cast(Board, self._call("topology.board"))


class HostedMetrics(Part):
    def supported(self) -> frozenset[str]:
        return frozenset(self._call("metrics.supported"))

    def sampler(self, names: Iterable[str]) -> Sampler:
        self._plugin.gate.check()
        wanted = known_names("metric", names, self._plugin.catalogue)
        return self._plugin.channel.sampler(self._ref, wanted)

    def read(self, names: Iterable[str], window_seconds: float = 0) -> Sample:
        check_seconds("window_seconds", window_seconds)
        with self.sampler(names) as sampler:
            if window_seconds:
                sampler.read()
                time.sleep(window_seconds)
            return sampler.read()


class HostedEvents(Part):
    def supported(self) -> frozenset[EventKind]:
        return frozenset(self._call("events.supported"))

    def wait(self, timeout: float | None = None) -> Event | None:
        deadline = math.inf
        if timeout is not None:
            check_seconds("timeout", timeout)
            deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            worker = self._plugin.channel.restarts
            event: Event | None = self._call("events.wait", min(left, _WAIT_SLICE_SECONDS))
            if event is not None:
                if event.kind == EventKind.XID and event.code is not None and event.code >= 0:
                    self._plugin.remember_xid(self._ref, event.code, worker)
                return evolve(event, device=self._ref.id)
            if time.monotonic() >= deadline:
                return None

    def acknowledge(self) -> None:
        self._call("events.acknowledge")
        self._plugin.forget_xids(self._ref)
