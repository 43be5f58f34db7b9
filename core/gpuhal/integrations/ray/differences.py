"""Finds the nodes that differ from the others of their kind."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from attrs import frozen

from gpuhal.model.snapshot import DeviceSnapshot

T = TypeVar("T")
Nodes = Mapping[str, Sequence[DeviceSnapshot]]


@frozen(kw_only=True)
class Difference:
    """`node` has `found` where its like have `usual`.

    `fact` is `model`, `device_count`, `driver_version` or a metric's name. `devices` has the ids
    of those that differ, and is empty where the fact is the whole node's.
    """

    node: str
    fact: str
    found: str
    usual: str
    devices: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f" on {', '.join(self.devices)}" if self.devices else ""
        return f"{self.fact} is {self.found}{where}; the others have {self.usual}"


def _metric(name: str) -> Callable[[DeviceSnapshot], object]:
    return lambda device: device.metrics.get(name)


# Only what stays the same under load: the PCIe generation in use, for one, does not.
_FACTS: Mapping[str, Callable[[DeviceSnapshot], object]] = {
    "model": lambda device: device.name,
    "driver_version": lambda device: device.driver_version,
    **{
        name: _metric(name)
        for name in (
            "memory_total_bytes",
            "power_limit_watts",
            "pcie_width_lanes",
            "pcie_max_generation_level",
            "links_active_count",
        )
    },
}


def differences(nodes: Nodes) -> Iterator[Difference]:
    """Nodes are compared with those of the same model; one with no devices, with none."""
    kinds: dict[str, dict[str, Sequence[DeviceSnapshot]]] = {}
    for node, devices in nodes.items():
        if devices:
            names = [device.name for device in devices if device.name]
            kinds.setdefault(_usual(names or ["unknown"]), {})[node] = devices
    largest = max(kinds, key=lambda model: len(kinds[model]), default="")
    for model, like in kinds.items():
        if len(like) == 1 < len(kinds[largest]):
            yield Difference(node=next(iter(like)), fact="model", found=model, usual=largest)
        count = _usual(map(len, like.values()))
        for node, devices in like.items():
            if len(devices) != count:
                found, usual = str(len(devices)), str(count)
                yield Difference(node=node, fact="device_count", found=found, usual=usual)
        for fact in _FACTS:
            yield from _odd_values(fact, like, count)


def _odd_values(fact: str, like: Nodes, count: int) -> Iterator[Difference]:
    """Compares each node's whole set of values, so that a narrow slot that all have is not odd."""
    read = _FACTS[fact]
    values = {
        node: tuple(sorted((it for it in map(read, devices) if it is not None), key=_natural))
        for node, devices in like.items()
    }
    fullest = min(count, max(map(len, values.values())))
    usual = Counter(_usual(each for each in values.values() if len(each) >= fullest))
    for node, own in values.items():
        surplus = Counter(own) - usual
        # More of the usual values is only more devices, unless some usual ones gave way to them.
        if odd := [it for it in surplus if it not in usual or usual - Counter(own)]:
            ids = tuple(device.id for device in like[node] if read(device) in odd)
            yield Difference(
                node=node,
                fact=fact,
                found=_listed(odd),
                usual=_listed(it for it in usual if it not in odd),
                devices=() if len(ids) == len(like[node]) else ids,
            )


def _usual(values: Iterable[T]) -> T:
    """The commonest; of equals the highest, since a fault takes away and an upgrade adds."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], _natural(value)))


def _natural(value: object) -> Any:
    if isinstance(value, tuple):
        return [_natural(each) for each in value]
    if isinstance(value, str):
        return [part.zfill(20) for part in re.split("([0-9]+)", value)]
    return value


def _listed(values: Iterable[object]) -> str:
    return ", ".join(f"{it:.15g}" if isinstance(it, float) else str(it) for it in values)
