"""Where each chip sits: its identity, slices, PCI path and direct links. None of it changes."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import frozen

from gpuhal import LinkPath, PciAddress
from gpuhal_mock.checks import Check, Mistake, list_of, number, one_of, switch, text, under, whole
from gpuhal_mock.models import MODEL_KEYS, Model, customised

MOST_DEVICES = 4096

# A slice's sevenths of the SMs, its eighths of the memory, and the MiB that it can use.
_SLICES = {
    "1g.10gb": (1, 1, 9728),
    "1g.20gb": (1, 2, 19968),
    "2g.20gb": (2, 2, 19968),
    "3g.40gb": (3, 4, 40192),
    "4g.40gb": (4, 4, 40192),
    "7g.80gb": (7, 8, 80384),
}

# The keys that say how many neighbours share a part of the PCI tree, nearest first.
_SHARED = {
    "devices_per_switch": LinkPath.SINGLE_SWITCH,
    "devices_per_switch_tree": LinkPath.MULTIPLE_SWITCHES,
    "devices_per_host_bridge": LinkPath.HOST_BRIDGE,
}
_PATHS = (LinkPath.SAME_BOARD, *_SHARED.values(), LinkPath.NUMA_NODE)


def _address(value: Any) -> PciAddress:
    spelling = text(value)
    try:
        return PciAddress.parse(spelling)
    except ValueError as error:
        raise Mistake(str(error)) from None


def _links(value: Any) -> Any:
    if isinstance(value, str):
        return one_of("kind of links", ["switch"])(value)
    return list_of(list_of(whole(0, MOST_DEVICES), 3, 3), 9 * MOST_DEVICES)(value)


GROUP_KEYS: Mapping[str, Check] = {
    **MODEL_KEYS,
    **dict.fromkeys(("count", "devices_per_fabric", *_SHARED), whole(1, MOST_DEVICES)),
    "pci_addresses": list_of(_address, MOST_DEVICES),
    "numa_node": whole(0, 1023),
    "ambient_celsius": number(-20, 60),
    "links": _links,
    "partitions": list_of(one_of("partition profile", _SLICES), 7),
    "parent_denied": switch,
}


class Slice(NamedTuple):
    uuid: str
    profile: str
    share: float  # of the chip's SMs
    memory_mib: int


class Port(NamedTuple):
    """The far end of a direct link."""

    device: int
    link: int


@frozen(kw_only=True, eq=False)
class Seat:
    """One chip in its machine."""

    index: int
    model: Model
    uuid: str
    serial: str
    address: PciAddress
    minor: int
    board: range  # the chips of its card
    ancestors: tuple[int, ...]  # for each of _PATHS, a number that its sharers have too
    numa_node: int
    cpus: frozenset[int]
    fabric: int | None  # the switch fabric that all its links go to
    ports: tuple[Port | None, ...]  # None is a link to that fabric
    slices: tuple[Slice, ...]
    parent_denied: bool
    ambient_celsius: float
    leakage: float  # these two are near 1: no two chips are quite alike
    insulation: float

    def path_to(self, other: Seat) -> LinkPath:
        for path, mine, theirs in zip(_PATHS, self.ancestors, other.ancestors, strict=True):
            if mine == theirs:
                return path
        return LinkPath.SYSTEM


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _uuid(prefix: str, digest: bytes) -> str:
    digits = digest.hex()
    return "-".join((prefix, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32]))


@functools.lru_cache(maxsize=64)
def _cpus_of(node: int, nodes: int, cpus: int) -> frozenset[int]:
    """As Linux numbers them: each core's first thread, then each core's second."""
    threads = 2 if cpus % (2 * nodes) == 0 else 1
    cores = cpus // threads
    near = range(node * cores // nodes, (node + 1) * cores // nodes)
    return frozenset(core + thread * cores for core in near for thread in range(threads))


def _count(group: Mapping[str, Any], model: Model) -> int:
    count: int = group.get("count", len(group.get("pci_addresses", ())) or model.chips_per_board)
    if count % model.chips_per_board:
        raise Mistake(f"a board of this model has {model.chips_per_board} chips", "count")
    if "pci_addresses" in group and len(group["pci_addresses"]) != count:
        raise Mistake(f"expected one for each of the {count} devices", "pci_addresses")
    return count


def _ports(links: Any, model: Model, members: range) -> list[list[Port | None]]:
    if links and not model.link_count:
        raise Mistake("this model has no direct links; set link_count to give it some")
    if links == "switch":
        return [[None] * model.link_count for _ in members]
    ports: list[list[Port | None]] = [[] for _ in members]
    for position, (a, b, count) in enumerate(links):
        with under(f"[{position}]"):
            if a == b or max(a, b) >= len(members):
                raise Mistake(f"expected two of this group's devices, 0 to {len(members) - 1}")
            if max(len(ports[a]), len(ports[b])) + count > model.link_count:
                raise Mistake(f"this model has only {model.link_count} links")
        for _ in range(count):
            ports[a].append(Port(members[b], len(ports[b])))
            ports[b].append(Port(members[a], len(ports[a]) - 1))
    return ports


def _check_partitions(names: Sequence[str], model: Model) -> None:
    if names and not model.has("partitions"):
        raise Mistake("this model cannot be partitioned")
    needs = (sum(_SLICES[name][part] for name in names) for part in range(3))
    limits = (7, 8, model.memory_mib - model.reserved_mib)
    units = ("sevenths of the SMs", "eighths of the memory", "MiB")
    for need, limit, unit in zip(needs, limits, units, strict=True):
        if need > limit:
            raise Mistake(f"these slices need {need} {unit}, and the chip has {limit}")


def _seats_of(
    group: Mapping[str, Any], model: Model, members: range, machine: Mapping[str, Any], minor: int
) -> Iterator[Seat]:
    seed, nodes, names = machine["seed"], machine["numa_nodes"], group.get("partitions", ())
    with under("links"):
        ports = _ports(group.get("links", ()), model, members)
    with under("partitions"):
        _check_partitions(names, model)
    if group.get("numa_node", 0) >= nodes:
        raise Mistake(f"the machine has {nodes}, numbered from 0: see numa_nodes", "numa_node")
    sizes = [model.chips_per_board]
    for key in _SHARED:
        sizes.append(group.get(key, sizes[-1]))
        if sizes[-1] % sizes[-2]:
            raise Mistake(f"expected a multiple of {sizes[-2]}, the level beneath it", key)
    for n, index in enumerate(members):
        firsts = [index - n % size for size in sizes]
        node = group.get("numa_node", firsts[-1] * nodes // machine["device_count"])
        digest = _digest(seed, model.name, index)
        addresses = group.get("pci_addresses")
        fabric = index - n % group.get("devices_per_fabric", len(members))
        yield Seat(
            index=index,
            model=model,
            uuid=_uuid("GPU", digest),
            serial=str(10**13 + int.from_bytes(_digest(seed, model.name, firsts[0])[-5:], "big")),
            address=addresses[n] if addresses else PciAddress(index // 224, 16 + index % 224),
            minor=minor + n,
            board=range(firsts[0], firsts[0] + sizes[0]),
            ancestors=(*firsts, node),
            numa_node=node,
            cpus=_cpus_of(node, nodes, machine["cpus"]),
            fabric=fabric if group.get("links") == "switch" else None,
            ports=tuple(ports[n]),
            slices=tuple(
                Slice(_uuid("MIG", _digest(digest, k)), it, _SLICES[it][0] / 7, _SLICES[it][2])
                for k, it in enumerate(names)
            ),
            parent_denied=group.get("parent_denied", False),
            ambient_celsius=group.get("ambient_celsius", machine["ambient_celsius"]),
            leakage=0.96 + 0.08 * digest[16] / 255,
            insulation=0.95 + 0.1 * digest[17] / 255,
        )


def lay_out(machine: Mapping[str, Any]) -> tuple[Seat, ...]:
    """The chips that a profile's checked keys describe."""
    if machine["cpus"] < machine["numa_nodes"]:
        raise Mistake("each NUMA node needs a CPU", "cpus")
    groups, total = [], 0
    for position, group in enumerate(machine["devices"]):
        with under(f"devices[{position}]"):
            model = customised(group)
            members = range(total, total := total + _count(group, model))
            if total > MOST_DEVICES:
                raise Mistake(f"a machine has at most {MOST_DEVICES} devices", "count")
        groups.append((group, model, members))
    seats: dict[PciAddress, Seat] = {}
    minors: Counter[str] = Counter()
    machine = {**machine, "device_count": total}
    for position, (group, model, members) in enumerate(groups):
        with under(f"devices[{position}]"):
            for seat in _seats_of(group, model, members, machine, minors[model.vendor]):
                if seats.setdefault(seat.address, seat) is not seat:
                    raise Mistake(f"two devices are at {seat.address}", "pci_addresses")
        minors[model.vendor] += len(members)
    return tuple(seats.values())
