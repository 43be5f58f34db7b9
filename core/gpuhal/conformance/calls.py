"""The calls behind each capability."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gpuhal.model.enums import Capability, ClockDomain
from gpuhal.protocols import Device
from gpuhal.sdk.capabilities import find_member

Calls = dict[str, Callable[[], object]]

_DOMAINS = [(str(domain),) for domain in ClockDomain]
_ARGUMENTS: dict[str, list[tuple[object, ...]]] = {
    Capability.CLOCK_CURRENT: [*_DOMAINS],
    Capability.CLOCK_MAX: [*_DOMAINS],
    Capability.CLOCK_SUPPORTED: [*_DOMAINS],
    Capability.ERROR_COUNTS: [(False,), (True,)],
}

# The capabilities whose calls list what there is, so that an empty answer denies them too.
_LISTINGS = {
    Capability.METRICS: ["metrics.supported"],
    Capability.PARTITIONS: ["partitions"],
    Capability.EVENTS: ["events.supported"],
    Capability.SETTINGS: ["settings.supported", "settings.actions"],
}

# All but the runtime, whose first use makes a compute context.
PASSIVE = [capability for capability in Capability if capability != Capability.RUNTIME]


def calls_of(device: Device, capability: Capability) -> Calls:
    """Each call, under the name that a report gives it."""
    calls: Calls = {}
    for path in _LISTINGS.get(capability, [str(capability)]):
        for arguments in _ARGUMENTS.get(path, [()]):
            label = f"{path}({', '.join(map(repr, arguments))})"
            calls[label] = partial(find_member(device, path), *arguments)
    return calls


def shows(capability: Capability, result: object) -> bool:
    """Whether a call's result shows that the device has the capability."""
    return bool(result) or capability not in _LISTINGS
