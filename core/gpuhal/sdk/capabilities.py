"""Finds what a device can do by trying each read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuhal.model.enums import Capability, ClockDomain
from gpuhal.model.errors import DeviceLost, DeviceTimeout, NotSupported

# Each raises NotSupported, or gives something false, when the capability is absent.
_PROBES: dict[Capability, Callable[[Any], object]] = {
    Capability.CLOCK_CURRENT: lambda device: _any_domain(device.clock.current_hertz),
    Capability.CLOCK_MAX: lambda device: _any_domain(device.clock.max_hertz),
    Capability.CLOCK_SUPPORTED: lambda device: _any_domain(device.clock.supported_hertz),
    Capability.THROTTLE_REASONS: lambda device: [device.clock.throttle_reasons()],
    Capability.MEMORY_USAGE: lambda device: device.memory.usage(),
    Capability.ERROR_COUNTS: lambda device: device.memory.error_counts(False),
    Capability.RETIRED_PAGES: lambda device: device.memory.retired_pages(),
    Capability.REMAPPED_ROWS: lambda device: device.memory.remapped_rows(),
    Capability.AFFINITY: lambda device: device.topology.affinity(),
    Capability.BOARD: lambda device: device.topology.board(),
    Capability.METRICS: lambda device: device.metrics.supported(),
    Capability.PROCESSES: lambda device: [device.processes()],
    Capability.PARTITIONS: lambda device: device.partitions(),
    Capability.EVENTS: lambda device: device.events.supported(),
    Capability.SETTINGS: lambda device: device.settings.supported() or device.settings.actions(),
    Capability.RUNTIME: lambda device: device.runtime.available(),
}


def _works(read: Callable[[Any], object], argument: object) -> bool:
    try:
        return bool(read(argument))
    except NotSupported:
        return False
    except (DeviceLost, DeviceTimeout):
        raise
    except Exception:
        return True  # forbidden or broken is not absent


def _any_domain(read: Callable[[str], object]) -> bool:
    return any(_works(lambda domain: [read(domain)], domain) for domain in ClockDomain)


def probe_capabilities(device: Any) -> frozenset[Capability]:
    return frozenset(
        capability
        for capability, probe in _PROBES.items()
        if find_member(device, capability) is not None and _works(probe, device)
    )


def find_member(device: Any, path: str) -> Any:
    """The part or method at a path such as `memory.usage`, or None if the device lacks it."""
    for name in path.split("."):
        device = getattr(device, name, None)
    return device
