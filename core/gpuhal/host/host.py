"""The machine's devices, from every plugin that was opened."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from typing import TypeVar

from gpuhal.host.device import HostedDevice
from gpuhal.host.lifetime import Gate
from gpuhal.host.parts import check_seconds, hosted_by, known_names, link_from_sysfs
from gpuhal.host.plugin import Plugin
from gpuhal.host.requests import Request
from gpuhal.host.sampling import PATIENCE_SECONDS
from gpuhal.host.session import PairLinks
from gpuhal.model.errors import Closed, GpuHalError
from gpuhal.model.lookup import DeviceKey, find_device
from gpuhal.model.metrics import MetricSpec
from gpuhal.model.records import Link, PluginStatus
from gpuhal.model.settings import SettingSpec
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.model.version import VERSION
from gpuhal.protocols import Device

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` for each item at once, on daemon threads, so that exit never waits for one."""
    outcomes: dict[int, R] = {}
    failures: list[BaseException] = []

    def run(index: int) -> None:
        try:
            outcomes[index] = work(items[index])
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(1, len(items))]
    for thread in threads:
        thread.start()
    if items:
        outcomes[0] = work(items[0])
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [outcomes[index] for index in range(len(items))]


class Host:
    """Made by `gpuhal.open`. Close it, or use it in a `with` block."""

    def __init__(
        self,
        *,
        _gate: Gate,
        _statuses: Sequence[PluginStatus],
        _devices: Mapping[Plugin, Sequence[HostedDevice]],
        _catalogue: Mapping[str, MetricSpec],
        _settings: Mapping[str, SettingSpec],
        _timeout: float | None,
    ) -> None:
        self._gate = _gate
        self._statuses = tuple(_statuses)
        self._by_plugin = _devices
        self._devices = tuple(itertools.chain.from_iterable(_devices.values()))
        self._catalogue = _catalogue
        self._settings = _settings
        self._timeout = _timeout
        self._last_snapshot: Snapshot | None = None

    @property
    def plugins(self) -> tuple[PluginStatus, ...]:
        return self._statuses

    @property
    def devices(self) -> tuple[Device, ...]:
        """The physical chips, fixed at open. One that cannot be read stays, as `failed`."""
        return self._devices

    @property
    def metric_catalogue(self) -> Mapping[str, MetricSpec]:
        """`gpuhal.METRICS`, and the open plugins' own metrics."""
        return self._catalogue

    @property
    def setting_catalogue(self) -> Mapping[str, SettingSpec]:
        """`gpuhal.SETTINGS`, and the open plugins' own settings."""
        return self._settings

    @property
    def last_snapshot(self) -> Snapshot | None:
        """The latest that any thread took, without waiting for a driver. Mind its `taken_at`."""
        return self._last_snapshot

    def device(self, key: DeviceKey) -> Device:
        """A chip or a partition, by position, id, UUID, PCI address or unique prefix of an id."""
        self._gate.check()
        return find_device(key, self._devices, self._partitions)

    def link(self, a: Device | int | str, b: Device | int | str) -> Link:
        """How any two devices are joined. Where no plugin can say, it answers from sysfs."""
        first, second = self._hosted(a), self._hosted(b)
        try:
            return first.topology.link(second)
        except Closed:
            raise
        except GpuHalError:
            return link_from_sysfs(first, second)

    def environment(self, devices: Iterable[Device | int | str]) -> dict[str, str]:
        """The variables that confine a job to these devices, which share a vendor and a plugin."""
        chosen = [self._hosted(device) for device in devices]
        if len({(device._plugin, device.info.vendor) for device in chosen}) != 1:
            raise ValueError("a job is confined to one or more devices of a single vendor")
        request = Request(None, "environment", tuple(device._ref for device in chosen))
        return dict(chosen[0]._plugin.channel.call(request))

    def snapshot(
        self,
        metrics: Iterable[str] | None = None,
        *,
        window_seconds: float = 0,
        timeout: float | None = None,
    ) -> Snapshot:
        """Read every device and link, with `metrics`, or else the cheap ones.

        Rates cover the time since the last snapshot of the same metrics, or `window_seconds`.
        On an isolated host, `timeout` shortens the host's own for this snapshot.
        """
        self._gate.check()
        check_seconds("window_seconds", window_seconds)
        names = None if metrics is None else known_names("metric", metrics, self._catalogue)
        if timeout is not None:
            check_seconds("timeout", timeout)
        seconds = min(timeout or math.inf, self._timeout or math.inf)
        if window_seconds:
            began = time.monotonic()
            self._survey(names, seconds / 2, whole=False)  # the two reads share the timeout
            seconds = max(seconds - (time.monotonic() - began), seconds / 10)
            time.sleep(window_seconds)
        self._last_snapshot = snapshot = self._take_snapshot(names, seconds)
        return snapshot

    def close(self) -> None:
        if self._gate.close():
            self._gate.drain(PATIENCE_SECONDS)
            for plugin in self._by_plugin:
                plugin.channel.close()

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hosted(self, device: Device | int | str) -> HostedDevice:
        found = self.device(device) if isinstance(device, DeviceKey) else device
        return hosted_by(self._gate, found)

    def _partitions(self) -> list[HostedDevice]:
        found: list[HostedDevice] = []
        for device in self._devices:
            with contextlib.suppress(GpuHalError):
                found += device.partitions()
        return found

    def _glance(self, metrics: Iterable[str]) -> Snapshot:
        """For `gpuhal list`: metrics, health and partitions alone, with no links."""
        return self._take_snapshot(tuple(metrics), self._timeout or math.inf, whole=False)

    def _take_snapshot(
        self, names: tuple[str, ...] | None, seconds: float, *, whole: bool = True
    ) -> Snapshot:
        taken_at = datetime.now(timezone.utc).replace(microsecond=0)
        surveys = self._survey(names, seconds, whole)
        self._gate.check()
        links: PairLinks = {}
        for _, found in surveys:
            links |= found

        def link(a: HostedDevice, b: HostedDevice) -> Link:
            if (known := links.get((a.info.id, b.info.id))) is None:
                return link_from_sysfs(a, b)
            return Link(a=a.info.id, b=b.info.id, path=known[0], direct_links=known[1])

        return Snapshot(
            taken_at=taken_at,
            hostname=os.uname().nodename if hasattr(os, "uname") else None,
            gpuhal_version=VERSION,
            plugins=self._statuses,
            devices=tuple(device for devices, _ in surveys for device in devices),
            links=tuple(
                itertools.starmap(link, itertools.combinations(self._devices if whole else (), 2))
            ),
        )

    def _survey(
        self, names: tuple[str, ...] | None, seconds: float, whole: bool
    ) -> list[tuple[list[DeviceSnapshot], PairLinks]]:
        deadline = time.monotonic() + seconds

        def read(plugin: Plugin) -> tuple[list[DeviceSnapshot], PairLinks]:
            devices = self._by_plugin[plugin]
            wanted = plugin.snapshot_metrics if names is None else names
            requests = [Request(device._ref, "snapshot", (wanted, whole)) for device in devices]
            linked = tuple(device._ref for device in devices) if whole else ()
            requests.append(Request(None, "links", linked))
            worker = plugin.channel.restarts
            *results, links = plugin.channel.call_each(requests, deadline)
            pairs = zip(devices, results, strict=True)
            read = [device._in_snapshot(result, wanted, worker) for device, result in pairs]
            return read, {} if isinstance(links, GpuHalError) else links

        plugins = [plugin for plugin, devices in self._by_plugin.items() if devices]
        return side_by_side(read, plugins) if self._timeout else [read(each) for each in plugins]
