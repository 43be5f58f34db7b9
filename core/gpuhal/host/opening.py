"""Starts the plugins, names their devices and makes the host."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from attrs import evolve

from gpuhal.host.device import HostedDevice
from gpuhal.host.discovery import PluginSpec, select
from gpuhal.host.host import Host, side_by_side
from gpuhal.host.lifetime import Gate
from gpuhal.host.loading import Started, status_of
from gpuhal.host.parts import check_timeout
from gpuhal.host.plugin import Plugin
from gpuhal.host.requests import Channel, Ref, Request
from gpuhal.host.session import Session, identity_of
from gpuhal.model.enums import PluginState
from gpuhal.model.errors import InputError, PluginError
from gpuhal.model.frozen import FrozenDict
from gpuhal.model.health import HealthOverrides, parse_overrides
from gpuhal.model.metrics import METRICS
from gpuhal.model.records import DeviceInfo
from gpuhal.model.settings import SETTINGS

DEFAULT_TIMEOUT_SECONDS = 60  # without persistence mode, a healthy start can take half a minute


class _Opened(NamedTuple):
    spec: PluginSpec
    channel: Channel
    started: Started
    infos: Sequence[DeviceInfo]


def open(
    *plugins: str,
    isolated: bool = False,
    timeout: float | None = None,
    writable: bool = False,
    health_overrides: HealthOverrides | None = None,
) -> Host:
    """Open the plugins named as `NAME[:ARGUMENT]`, else GPUHAL_PLUGINS, else the automatic ones.

    `isolated`, which `timeout` implies, gives each plugin a worker process. `timeout`, in seconds,
    bounds each call, and `open` and `snapshot` as wholes. Settings change only if `writable`.
    `health_overrides` maps a finding's code to a severity, or to a severity and an action.
    A named plugin that does not start raises `PluginError`, or `InputError` for its argument.
    """
    if isolated and timeout is None:
        timeout = DEFAULT_TIMEOUT_SECONDS
    return open_host(plugins, timeout=timeout, writable=writable, overrides=health_overrides)


def open_host(
    plugins: Sequence[str],
    *,
    timeout: float | None,
    writable: bool = False,
    overrides: HealthOverrides | None = None,
    fork: bool = False,
    strict: bool = True,
    reap: bool = True,
) -> Host:
    """`open`, with what the command line needs besides.

    `fork` starts workers sooner, and is safe only in a young process with one thread.
    Without `strict`, a named plugin that does not start is a status like any other.
    Without `reap`, closing does not wait for the workers, which suits a process about to end.
    """
    if timeout is not None:
        check_timeout(timeout)
    overrides = dict(overrides or {})
    parse_overrides(overrides)
    deadline = time.monotonic() + (timeout or math.inf)
    specs = select(plugins)
    with contextlib.ExitStack() as on_failure:
        starts = []
        for spec in specs:
            starts.append((spec, _channel(spec, timeout, fork, reap), deadline))
            on_failure.callback(starts[-1][1].close)
        opened = side_by_side(_start, starts) if timeout else [_start(each) for each in starts]
        for spec, _, started, _ in opened:
            if strict and spec.named and started.status and not started.running:
                status = started.status
                raise InputError(status.detail) if started.bad_input else PluginError(status)
        host = _assemble(opened, timeout, writable, overrides)
        on_failure.pop_all()
    return host


def _channel(spec: PluginSpec, timeout: float | None, fork: bool, reap: bool) -> Channel:
    if timeout is None or spec.problem:
        return Session(spec)
    from gpuhal.host.isolation.channel import IsolatedChannel
    from gpuhal.host.isolation.process import Launch

    return IsolatedChannel(Launch.now(spec, reap), timeout, fork=fork)


def _start(job: tuple[PluginSpec, Channel, float]) -> _Opened:
    spec, channel, deadline = job
    if spec.problem:
        return _Opened(
            spec, channel, Started(status_of(spec, PluginState.FAILED, spec.problem)), ()
        )
    started = channel.start(deadline)
    if not started.running:
        channel.close()
    requests = [
        Request(Ref(f"{spec.name}#{n}", n), "identify") for n in range(started.device_count)
    ]
    results = channel.call_each(requests, deadline) if requests else []
    # A device that cannot even say who it is stays in the list.
    infos = [info if isinstance(info, DeviceInfo) else DeviceInfo() for info in results]
    return _Opened(spec, channel, started, infos)


def _assemble(
    opened: Sequence[_Opened], timeout: float | None, writable: bool, overrides: HealthOverrides
) -> Host:
    running = [each for each in opened if each.started.running]
    own_metrics = {spec.name: spec for each in running for spec in each.started.metrics}
    own_settings = {spec.name: spec for each in running for spec in each.started.settings}
    catalogue = FrozenDict({**METRICS, **own_metrics, **METRICS})
    settings = FrozenDict({**SETTINGS, **own_settings})
    gate, taken = Gate(), set[str]()
    devices: dict[Plugin, list[HostedDevice]] = {}
    for spec, channel, started, infos in running:
        specs = (*METRICS.values(), *started.metrics)
        cheap = tuple(dict.fromkeys(each.name for each in specs if each.cheap))
        plugin = Plugin(spec.name, channel, gate, writable, overrides, catalogue, settings, cheap)
        devices[plugin] = []
        for position, reported in enumerate(infos):
            info = evolve(
                reported,
                id=_unique_id(reported, spec.name, taken),
                vendor=reported.vendor or started.vendor,
                plugin=spec.name,
                index=len(taken),
            )
            taken.add(info.id)
            ref = Ref(info.id, position, identity_of(reported))
            devices[plugin].append(HostedDevice(plugin, ref, info))
    return Host(
        _gate=gate,
        _statuses=[each.started.status for each in opened if each.started.status],
        _devices=devices,
        _catalogue=catalogue,
        _settings=settings,
        _timeout=timeout,
    )


def _unique_id(info: DeviceInfo, plugin: str, taken: set[str]) -> str:
    by_address = f"{plugin}@{info.pci_address}" if info.pci_address else None
    for candidate in (info.id, info.uuid, by_address):
        if candidate and candidate not in taken:
            return candidate
    number = len(taken)
    while f"{plugin}#{number}" in taken:
        number += 1
    return f"{plugin}#{number}"
