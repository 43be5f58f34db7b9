"""Which devices a `CUDA_VISIBLE_DEVICES` value means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from gpuhal.host.host import Host
from gpuhal.model.enums import HealthState
from gpuhal.model.errors import GpuHalError, NotSupported
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.scheduling.placement import DeviceSequence
from gpuhal.scheduling.request import Unsatisfiable

_ORDINAL = re.compile(r"\s*([+-]?)0*([0-9]+)", re.ASCII)
_OLD_PARTITION = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})")
_INSTANCE_DETAILS = "nvidia.gpu_instance_id", "nvidia.compute_instance_id"
# A container's runtime has applied these already, and their numbers are the outer machine's.
_FOR_CONTAINER_RUNTIMES = {"NVIDIA_VISIBLE_DEVICES", "IX_VISIBLE_DEVICES"}


@frozen
class VisibleDevices(DeviceSequence):
    """The devices in the order of their CUDA ordinals. With a `doubt`, they are a best guess."""

    doubt: str | None = None

    @property
    def certain(self) -> bool:
        return self.doubt is None


def visible_devices(
    host: Host | Snapshot, value: str | None, *, order: str | None = None, vendor: str | None = None
) -> VisibleDevices:
    """What CUDA shows with CUDA_VISIBLE_DEVICES=`value` and CUDA_DEVICE_ORDER=`order`.

    None is a variable that is not set. Each vendor's runtime counts its own devices only, so
    name the `vendor` on a machine that has several.
    """
    if order not in (None, "", "FASTEST_FIRST", "PCI_BUS_ID"):
        raise ValueError(f"CUDA_DEVICE_ORDER is FASTEST_FIRST or PCI_BUS_ID, not {order!r}")
    snapshot = host if isinstance(host, Snapshot) else host.snapshot(())
    chips = [each for each in snapshot.devices if vendor in (None, each.vendor)]
    return _resolve(host, chips, value, order)


def _resolve(
    host: Host | Snapshot, chips: Sequence[DeviceSnapshot], value: str | None, order: str | None
) -> VisibleDevices:
    if all(each.pci_address for each in chips):
        chips = sorted(chips, key=lambda each: each.pci_address or 0)
    if value is None:
        return VisibleDevices(tuple(chips), _doubt_about_ordinals(chips, order))
    entries = value.split(",")
    found: list[DeviceSnapshot] = []
    doubt = None
    if _by_ordinal(chips, value):
        found = list(_numbered(chips, entries))
        doubt = _doubt_about_ordinals(chips, order) if found else None
    else:
        for entry in entries:
            if len(matches := _named(host, chips, entry.strip())) != 1:
                doubt = _doubt_about_name(chips, entry.strip())
                break
            found += matches
    if len({each.id for each in found}) < len(found):
        return VisibleDevices(())
    split = [each for each in found if each.partitions or each.parent_id]
    if not split:
        return VisibleDevices(tuple(found), doubt)
    if len(found) > 1 or len(split[0].partitions) > 1:
        doubt = doubt or "which partitions CUDA shows, of several, depends on the driver"
    return VisibleDevices(split[0].partitions[:1] or (split[0],), doubt)


def _by_ordinal(chips: Sequence[DeviceSnapshot], value: str) -> bool:
    """The first entry fixes the form. Some vendors' UUIDs begin with digits."""
    first = value.partition(",")[0]
    return bool(_ORDINAL.match(first)) and all(each.uuid != first for each in chips)


def _numbered(chips: Sequence[DeviceSnapshot], entries: Sequence[str]) -> Iterator[DeviceSnapshot]:
    for entry in entries:
        match = _ORDINAL.match(entry)
        number = int(match[1] + match[2][:10]) if match else -1
        if not 0 <= number < len(chips):
            return
        yield chips[number]


def _named(
    host: Host | Snapshot, chips: Sequence[DeviceSnapshot], entry: str
) -> list[DeviceSnapshot]:
    devices = [each for chip in chips for each in (chip, *chip.partitions)]
    if exact := [each for each in devices if each.uuid == entry]:
        return exact
    if old := _OLD_PARTITION.fullmatch(entry):
        instance = int(old[2]), int(old[3])
        partitions = [each for chip in _named(host, chips, old[1]) for each in chip.partitions]
        return [each for each in partitions if _instance_of(host, each) == instance]
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    return [each for each in devices if (each.uuid or "").lower().startswith(entry.lower())]


def _instance_of(host: Host | Snapshot, partition: DeviceSnapshot) -> tuple[object, ...] | None:
    if isinstance(host, Snapshot):
        return None
    try:
        return tuple(
            map(host.device(partition.id).details(_INSTANCE_DETAILS).get, _INSTANCE_DETAILS)
        )
    except GpuHalError:
        return None


def _doubt_about_name(chips: Sequence[DeviceSnapshot], entry: str) -> str | None:
    if (old := _OLD_PARTITION.fullmatch(entry)) and any(
        chip.partitions and (chip.uuid or "").startswith(old[1]) for chip in chips
    ):
        return f"no partition is known to have the instance numbers in {entry}"
    if entry.startswith(("GPU-", "MIG-")) and not all(chip.uuid for chip in chips):
        return f"{entry} may be a device whose UUID cannot be read"
    return None


def _doubt_about_ordinals(chips: Sequence[DeviceSnapshot], order: str | None) -> str | None:
    if len(chips) < 2:
        return None
    doubts = {
        "the machine has several vendors, each of which counts its own devices": (
            len({each.vendor for each in chips}) > 1
        ),
        "CUDA may not count a device that has failed": (
            any(each.health.state == HealthState.FAILED for each in chips)
        ),
        "a device's PCI address is not known": not all(each.pci_address for each in chips),
        "how CUDA counts partitioned devices depends on the driver": (
            any(each.partitions for each in chips)
        ),
        "the models differ, and CUDA counts the fastest first unless "
        "CUDA_DEVICE_ORDER=PCI_BUS_ID": (
            order != "PCI_BUS_ID" and len({each.name or each.id for each in chips}) > 1
        ),
    }
    return next((doubt for doubt, holds in doubts.items() if holds), None)


def allowed_by(environment: Mapping[str, str], host: Host) -> list[str]:
    """The ids of the devices that a job can be confined to without leaving `environment`."""
    families: dict[tuple[str, str], list[DeviceSnapshot]] = {}
    for chip in host.snapshot(()).devices:
        families.setdefault((chip.vendor, chip.plugin), []).append(chip)
    allowed = []
    for chips in families.values():
        ids, variables = _confinable(host, chips)
        for name in sorted((variables - _FOR_CONTAINER_RUNTIMES) & environment.keys()):
            value = environment[name]
            visible = _resolve(host, chips, value, environment.get("CUDA_DEVICE_ORDER"))
            # A doubt about a name only leaves devices out. One about a number may let one in.
            if visible.doubt and _by_ordinal(chips, value) and len(visible) < len(chips):
                raise Unsatisfiable(
                    f"cannot tell which devices {name}={value} means: {visible.doubt}. "
                    "Name them by UUID",
                    need="allowed",
                    short_by=1,
                )
            ids &= {each.id for each in visible}
        allowed += sorted(ids)
    return allowed


def _confinable(host: Host, chips: Sequence[DeviceSnapshot]) -> tuple[set[str], set[str]]:
    """The ids of the devices that some variable can confine a job to, and those variables."""
    ids, variables = set(), set[str]()
    for chip in chips:
        for each in chip.partitions or (chip,):
            try:
                variables |= host.environment([each.id]).keys()
            except NotSupported:
                continue
            except GpuHalError:
                pass  # its health keeps it from jobs until it has recovered
            ids.add(each.id)
    return (ids if variables else set()), variables
