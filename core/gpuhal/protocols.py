"""What a device is, to programs and to plugins alike.

Every call blocks and is thread-safe, and either returns a real value or raises a `GpuHalError`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar, runtime_checkable

from gpuhal.model.enums import Capability, EventKind, PeerAccess, ThrottleReason
from gpuhal.model.health import Health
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
from gpuhal.model.sample import Details, Sample
from gpuhal.model.settings import Choices, SettingState, SettingValue

_Self = TypeVar("_Self")


class _Resource(Protocol):
    def close(self) -> None:
        """Release it. Closing again does nothing; any other use raises `Closed`."""

    def __enter__(self: _Self) -> _Self: ...

    def __exit__(self, *exception: object) -> None: ...


@runtime_checkable
class Clock(Protocol):
    """Frequencies by domain: `sm`, `memory`, `graphics` or `video`."""

    def current_hertz(self, domain: str) -> int: ...

    def max_hertz(self, domain: str) -> int: ...

    def supported_hertz(self, domain: str) -> tuple[int, ...]:
        """The frequencies that the domain can be set to, lowest first."""

    def throttle_reasons(self) -> frozenset[ThrottleReason]: ...


@runtime_checkable
class Memory(Protocol):
    def usage(self) -> MemoryUsage: ...

    def error_counts(self, lifetime: bool = False) -> ErrorCounts:
        """ECC errors since the driver loaded, or over the device's life."""

    def retired_pages(self) -> RetiredPages: ...

    def remapped_rows(self) -> RemappedRows: ...


@runtime_checkable
class Topology(Protocol):
    def link(self, peer: Device) -> Link: ...

    def peer_access(self, peer: Device) -> frozenset[PeerAccess]:
        """What this device may do to the peer's memory."""

    def affinity(self) -> Affinity: ...

    def board(self) -> Board: ...


@runtime_checkable
class Sampler(_Resource, Protocol):
    """A prepared read of some metrics. Each sampler keeps its own baseline for rates."""

    def read(self) -> Sample:
        """A fresh sample. What cannot be read is in `sample.missing`; it is never raised."""


@runtime_checkable
class Metric(Protocol):
    def supported(self) -> frozenset[str]: ...

    def sampler(self, names: Iterable[str]) -> Sampler: ...

    def read(self, names: Iterable[str], window_seconds: float = 0) -> Sample:
        """One sample. With a window it waits that long, so that rates have an interval."""


@runtime_checkable
class Events(Protocol):
    def supported(self) -> frozenset[EventKind]: ...

    def wait(self, timeout: float | None = None) -> Event | None:
        """The next event, or None after `timeout` seconds. Each event goes to one waiter."""

    def acknowledge(self) -> None:
        """Forget the Xids seen so far, so that they no longer count against health."""


@runtime_checkable
class Settings(Protocol):
    """Whatever changes something needs `gpuhal.open(writable=True)`."""

    def supported(self) -> frozenset[str]: ...

    def get(self, name: str) -> SettingState:
        """Raises `NoData` for a setting that the driver can write but not report."""

    def choices(self, name: str) -> Choices: ...

    def check(self, name: str, value: object) -> SettingValue:
        """The value that `set` would write, or the ValueError that it would raise."""

    def set(self, name: str, value: SettingValue) -> None: ...

    def reset(self, name: str) -> None: ...

    def temporarily(self, values: Mapping[str, SettingValue]) -> AbstractContextManager[None]:
        """Set the values for a `with` block, and put the earlier ones back however it ends."""

    def actions(self) -> frozenset[str]: ...

    def run(self, action: str) -> None: ...

    def bind_thread(self) -> None:
        """Keep the calling thread on the CPUs nearest to the device."""

    def unbind_thread(self) -> None:
        """Give the calling thread back the CPUs that it had before `bind_thread`."""


@runtime_checkable
class DeviceBuffer(_Resource, Protocol):
    @property
    def size_bytes(self) -> int: ...

    @property
    def address(self) -> int: ...


@runtime_checkable
class PinnedBuffer(DeviceBuffer, Protocol):
    """Page-locked host memory."""

    @property
    def device_address(self) -> int | None:
        """Where the device sees the buffer; None unless it was allocated as `mapped`."""

    def view(self) -> memoryview:
        """The bytes, writable. The memory stays valid for as long as any view lives."""


@runtime_checkable
class Marker(_Resource, Protocol):
    """A point in a stream's work: what CUDA calls an event."""

    def done(self) -> bool: ...

    def synchronize(self) -> None: ...

    def seconds_since(self, earlier: Marker) -> float: ...


@runtime_checkable
class Stream(_Resource, Protocol):
    """A queue of work that runs in order."""

    def synchronize(self) -> None:
        """Wait for the work so far. An exception from a callback is raised here."""

    def call(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the host after the work so far. It must not use the runtime."""

    def record(self) -> Marker: ...

    def wait(self, marker: Marker) -> None:
        """Hold later work back until `marker` is reached."""


@runtime_checkable
class Runtime(Protocol):
    """Memory and copies on the device. In-process only; first use creates a compute context."""

    def allocate(self, size_bytes: int) -> DeviceBuffer: ...

    def allocate_pinned(
        self,
        size_bytes: int,
        *,
        mapped: bool = False,
        portable: bool = False,
        write_combined: bool = False,
    ) -> PinnedBuffer: ...

    def copy(
        self,
        destination: Any,
        source: Any,
        size_bytes: int | None = None,
        *,
        destination_offset: int = 0,
        source_offset: int = 0,
        stream: Stream | None = None,
    ) -> None:
        """Copy between buffers and anything with the buffer protocol; by default all the source.

        It blocks unless it is given a stream.
        """

    def stream(self) -> Stream: ...

    def synchronize(self) -> None: ...

    def profiler_range(self) -> AbstractContextManager[None]:
        """Have an attached profiler record for the length of a `with` block."""


@runtime_checkable
class Device(Protocol):
    """One chip or partition. Every part is there; one that it lacks raises `NotSupported`."""

    @property
    def info(self) -> DeviceInfo: ...

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    @property
    def clock(self) -> Clock: ...

    @property
    def memory(self) -> Memory: ...

    @property
    def topology(self) -> Topology: ...

    @property
    def metrics(self) -> Metric: ...

    @property
    def events(self) -> Events: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def runtime(self) -> Runtime: ...

    def processes(self) -> Sequence[Process]: ...

    def health(self) -> Health:
        """Never raises for a sick device: its state is `failed`."""

    def partitions(self) -> Sequence[Device]:
        """The device's slices; none if it is whole."""

    def details(self, names: Iterable[str] | None = None) -> Details:
        """Slow or vendor-only facts: those named, or all."""


@runtime_checkable
class Backend(Protocol):
    """What a plugin's `gpuhal_open` returns."""

    def devices(self) -> Sequence[Any]:
        """Objects shaped like `Device`, usually `sdk.BaseDevice`s. Only `info` is required."""

    def environment(self, devices: Sequence[Any]) -> Mapping[str, str]:
        """The variables that confine a job to these devices."""

    def close(self) -> None: ...
