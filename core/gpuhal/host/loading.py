"""Imports and opens one plugin. Whatever goes wrong becomes its status."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import pluggy

from gpuhal.host.discovery import PluginSpec
from gpuhal.model.enums import PluginState
from gpuhal.model.errors import GpuHalError, InputError, NoDriver, as_gpuhal_error
from gpuhal.model.metrics import MetricSpec
from gpuhal.model.records import PluginStatus
from gpuhal.model.settings import SettingSpec
from gpuhal.model.version import API_VERSION
from gpuhal.sdk.hooks import Hooks, PluginInfo


class Started(NamedTuple):
    """How a start ended. A plugin that is neither named nor automatic has no status."""

    status: PluginStatus | None
    vendor: str = ""
    device_count: int = 0
    metrics: tuple[MetricSpec, ...] = ()
    settings: tuple[SettingSpec, ...] = ()
    bad_input: bool = False

    @property
    def running(self) -> bool:
        states = PluginState.READY, PluginState.NO_DEVICES
        return self.status is not None and self.status.state in states


class Loaded(NamedTuple):
    started: Started
    backend: Any = None
    devices: tuple[Any, ...] = ()


def status_of(
    spec: PluginSpec, state: PluginState, detail: str, versions: Mapping[str, str] | None = None
) -> PluginStatus:
    package = {"package": spec.package} if spec.package else {}
    found = {str(name): str(version) for name, version in (versions or {}).items()}
    return PluginStatus(spec.name, state, detail, package | found)


def load(spec: PluginSpec) -> Loaded:
    stage = f"importing {spec.target} failed; reinstall or uninstall {spec.package}"
    try:
        manager = register(spec)
        info = manager.hook.gpuhal_describe()
        if not isinstance(info, PluginInfo):
            stage = ""
            raise TypeError(f"gpuhal_describe lacks @sdk.hookimpl, or gave {info!r} for PluginInfo")
        if not (spec.named or info.automatic):
            return Loaded(Started(None))
        if refusal := _incompatibility(info.api):
            return Loaded(Started(status_of(spec, PluginState.INCOMPATIBLE, refusal)))
        stage = ""
        manager.check_pending()
        return _open(spec, info, manager.hook.gpuhal_open(argument=spec.argument))
    except NoDriver as error:
        return Loaded(Started(status_of(spec, PluginState.NO_DRIVER, str(error))))
    except (Exception, SystemExit) as error:
        from gpuhal.host.blame import place_of

        is_a_bug = not isinstance(error, GpuHalError)
        cause = f"{as_gpuhal_error(error)}{place_of(error) if is_a_bug else ''}"
        status = status_of(spec, PluginState.FAILED, f"{stage}: {cause}" if stage else cause)
        return Loaded(Started(status, bad_input=isinstance(error, InputError)))


def register(spec: PluginSpec) -> pluggy.PluginManager:
    # A manager for each plugin, so that no plugin's failure loses another's result.
    module, _, attribute = spec.target.partition(":")
    parts = filter(None, attribute.strip().split("."))
    manager = pluggy.PluginManager("gpuhal")
    manager.add_hookspecs(Hooks)
    manager.register(functools.reduce(getattr, parts, import_module(module.strip())), spec.name)
    return manager


def _incompatibility(api: tuple[int, int]) -> str:
    (major, minor), (our_major, our_minor) = api, API_VERSION
    if major == our_major and minor <= our_minor:
        return ""
    behind = "gpuhal" if (major, minor) > API_VERSION else "the plugin"
    return (
        f"written for plugin API {major}.{minor}, but this gpuhal has "
        f"API {our_major}.{our_minor}: upgrade {behind}"
    )


def _open(spec: PluginSpec, info: PluginInfo, backend: Any) -> Loaded:
    if backend is None:
        raise TypeError("gpuhal_open is missing or gave None, not a Backend")
    try:
        devices = tuple(backend.devices())
        state, detail = PluginState.READY, str(getattr(backend, "detail", ""))
        if not devices:
            advice = "the driver sees no device; in a container, check that one is passed in"
            state, detail = PluginState.NO_DEVICES, "; ".join(filter(None, (detail, advice)))
        status = status_of(spec, state, detail, getattr(backend, "versions", None))
        metrics = info.metrics + tuple(getattr(backend, "metrics", ()))
    except BaseException:
        backend.close()
        raise
    return Loaded(
        Started(status, info.vendor, len(devices), metrics, info.settings), backend, devices
    )
