"""What the rules work on, in the child process: the options, and hosts opened on first use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from gpuhal.conformance.options import Options
from gpuhal.conformance.rule import Failure
from gpuhal.host.discovery import PluginSpec, select
from gpuhal.host.host import Host
from gpuhal.host.loading import load
from gpuhal.host.opening import open_host
from gpuhal.host.parts import same_plugin
from gpuhal.model.enums import PluginState
from gpuhal.model.errors import GpuHalError
from gpuhal.model.records import Event
from gpuhal.model.settings import SettingValue
from gpuhal.protocols import Device


class Bench:
    """`tell(kind, *values)` sends the supervisor what it needs to clean up after a crash."""

    def __init__(self, options: Options, tell: Callable[..., None]) -> None:
        self.options = options
        self.tell = tell
        self.parents: dict[str, str | None] = {}
        self.events_taken: dict[str, list[Event]] = {}  # by one rule, for another to judge
        self._hosts: dict[str, Host] = {}
        self._devices: dict[str, Device] = {}
        self._bare: list[Any] | None = None
        self._resources = contextlib.ExitStack()

    @property
    def specs(self) -> list[PluginSpec]:
        return select(self.options.plugins)

    def open(self, *, writable: bool = False, in_process: bool = False) -> Host:
        """A new host, which the caller closes."""
        timeout = self.options.timeout if self.options.isolated and not in_process else None
        return open_host(self.options.plugins, timeout=timeout, writable=writable, strict=False)

    @property
    def host(self) -> Host:
        return self._shared("first")

    @property
    def second_host(self) -> Host:
        return self._shared("second")

    @property
    def writable_host(self) -> Host:
        assert self.options.allow_writes
        return self._shared("writable")

    def device(self, device_id: str) -> Device:
        if not self._devices:
            self._devices = {device.info.id: device for device in self.host.devices}
        if device_id not in self._devices and (parent := self.parents.get(device_id)):
            self._devices |= {it.info.id: it for it in self.device(parent).partitions()}
        if device_id not in self._devices:
            cause = "its identity changes from one opening to the next, or it has left the bus"
            raise Failure("the device to be listed again", "it is gone", cause)
        return self._devices[device_id]

    def siblings(self, device: Device) -> list[Device]:
        """The other chips of the same backend."""
        return [
            other
            for other in self.host.devices
            if other is not device and same_plugin(other, device)
        ]

    def bare(self, device: Device) -> Any:
        """The plugin's own object for a chip, without the host's shielding."""
        if self._bare is None:
            self._bare = []
            for spec in self.running_specs():
                loaded = load(spec)
                self._bare += loaded.devices
                if loaded.backend is not None:
                    self._resources.callback(_close_quietly, loaded.backend)
        if len(self._bare) != len(self.host.devices):
            cause = "the plugin cannot be open twice at once"
            raise Failure(f"{len(self.host.devices)} devices again", len(self._bare), cause)
        return self._bare[device.info.index]

    def running_specs(self) -> list[PluginSpec]:
        ready = {it.name for it in self.host.plugins if it.state == PluginState.READY}
        return [spec for spec in self.specs if spec.name in ready]

    def put_back(self, device_id: str, name: str, value: SettingValue | None) -> None:
        """Restore a setting; None stands for one that cannot be read, which is reset."""
        settings = self.writable_host.device(device_id).settings
        if value is None:
            settings.reset(name)
            return
        try:
            settings.set(name, value)  # even if it seems unchanged: the read may be what is wrong
        except GpuHalError:
            if settings.get(name).requested != value:
                raise
        if (found := settings.get(name).requested) != value:
            raise Failure(f"{name} to be {value} again", found)

    def close(self) -> None:
        """Let go of the driver. Hosts open again on their next use."""
        self._hosts, self._devices, self._bare = {}, {}, None
        self._resources.close()

    def _shared(self, role: str) -> Host:
        if role not in self._hosts:
            self._hosts[role] = self._resources.enter_context(
                self.open(writable=role == "writable")
            )
        return self._hosts[role]


def _close_quietly(backend: Any) -> None:
    with contextlib.suppress(Exception):  # one rule judges closing
        backend.close()
