"""Who each device and each partition is."""

from __future__ import annotations

import re

from attrs import asdict

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.readings import MIB, is_placeholder, listed, read_all, read_one, toward
from gpuhal.conformance.rule import expect, rule
from gpuhal.model.enums import Capability
from gpuhal.protocols import Device

_TEXTS = ("uuid", "name", "serial", "driver_version", "device_file", "partition_profile")
_SHARES_MEMORY = re.compile(r"\b\d+c\.")  # compute instances of one slice, as in 1c.3g.20gb


@rule(
    "IDN-001",
    "A chip has a UUID or a PCI address, and each text of its identity is real or None.",
    cause="a driver's placeholder or padding is passed on, or identify() raises",
)
def identity_is_real(device: Device, bench: Bench) -> None:
    info = device.info
    expect(info.uuid or info.pci_address or info.parent_id, "a UUID or a PCI address", "neither")
    for field in _TEXTS:
        if (text := getattr(info, field)) is not None:
            real = text.isprintable() and text == text.strip() and not is_placeholder(text)
            expect(real, f"a printable {field} with no padding, or None", ascii(text))


@rule(
    "IDN-002",
    "No two devices share a UUID, and no two chips a PCI address.",
    cause="the identity is read from the board or from the first device, not from this one",
)
def identity_is_unique(device: Device, bench: Bench) -> None:
    info = device.info
    for other in bench.siblings(device):
        # A partition shares its parent's address.
        for field in ("uuid",) if info.parent_id else ("uuid", "pci_address"):
            mine = getattr(info, field)
            clash = mine is not None and mine == getattr(other.info, field)
            expect(not clash, f"a {field} of its own", f"{mine}, as device {other.info.index} has")


@rule(
    "IDN-003",
    "A chip has the same identity and position each time that the plugin is opened.",
    cause="an id that is made up at start, or devices listed in no fixed order",
    scope="chip",
)
def identity_is_stable(device: Device, bench: Bench) -> None:
    again, index = bench.second_host.devices, device.info.index
    expect(len(again) == len(bench.host.devices), f"{len(bench.host.devices)} devices", len(again))
    for field, value in asdict(device.info, recurse=False).items():
        found = getattr(again[index].info, field)
        expect(found == value, f"the {field} {value} again", found)


@rule(
    "IDN-004",
    "The environment that confines a job to a chip differs from that for every other chip.",
    cause="environment() ignores the devices that it is given",
    scope="chip",
)
def environment_tells_apart(device: Device, bench: Bench) -> None:
    mine = bench.host.environment([device])
    usable = mine and all(name and "=" not in name and value for name, value in mine.items())
    expect(usable, "variables with names and values", mine)
    for other in bench.siblings(device):
        theirs = toward(other, bench.host.environment, [other])
        expect(mine != theirs, "an environment of its own", f"{mine}, as for {other.info.id}")


@rule(
    "PAR-001",
    "Each partition has a profile and an identity of its own, the same in every listing.",
    cause="partitions take their parent's identity, or are made up anew on each call",
    scope="chip",
    needs=Capability.PARTITIONS,
)
def partitions_are_distinct(device: Device, bench: Bench) -> None:
    infos = [partition.info for partition in device.partitions()]
    again = [partition.info for partition in device.partitions()]
    expect(infos == again, listed(it.id for it in infos), f"{listed(it.id for it in again)} next")
    # The host merges partitions that look alike, so the plugin is asked directly.
    reported = [device.info, *(partition.info for partition in bench.bare(device).partitions())]
    uuids = [info.uuid for info in reported if info.uuid]
    expect(len(set(uuids)) == len(uuids), "a different UUID for each", listed(uuids))
    for info in infos:
        expect(info.partition_profile, f"a profile for {info.id}", "none")


@rule(
    "PAR-002",
    "The partitions' memory fits in their chip's.",
    cause="a partition is read through its parent's handle",
    scope="chip",
    needs=Capability.PARTITIONS,
)
def partitions_fit(device: Device, bench: Bench) -> None:
    (total,) = read_all(device, "memory_total_bytes")
    partitions = device.partitions()
    sizes = [read_one(partition, "memory_total_bytes") or 0 for partition in partitions]
    overlap = any(_SHARES_MEMORY.search(it.info.partition_profile or "") for it in partitions)
    taken = max(sizes, default=0) if overlap else sum(sizes)
    expect(taken <= total, f"at most the chip's {total / MIB:,.0f} MiB", f"{taken / MIB:,.0f} MiB")
