"""The plugin against the kernel. In a virtual machine sysfs may know little, which is no fault."""

from __future__ import annotations

from pathlib import Path

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.readings import listed, optional, read
from gpuhal.conformance.rule import expect, rule
from gpuhal.model.enums import Capability
from gpuhal.model.errors import NotSupported
from gpuhal.model.pci import PciAddress
from gpuhal.protocols import Device
from gpuhal.sdk import sysfs

_ACCELERATOR_CLASSES = ("0x03", "0x12", "0x0b40")
_OTHER_CLASSES = {"0x01": "a storage controller", "0x02": "a network card", "0x06": "a bridge"}
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6, "128": 7}


def _text(folder: Path, name: str) -> str:
    try:
        return (folder / name).read_text().strip()
    except (OSError, ValueError):
        return ""


def _address(device: Device) -> PciAddress:
    if device.info.simulated or device.info.pci_address is None:
        raise NotSupported("the device is simulated or has no PCI address")
    return device.info.pci_address


def _folder(device: Device) -> Path:
    if not (folder := sysfs.device_folder(_address(device))).exists():
        raise NotSupported(f"sysfs does not show {folder.name}")
    return folder


@rule(
    "SYS-001",
    "The PCI address is an accelerator's in sysfs, with the same vendor and device ids.",
    cause="an address that is misread, or the two ids left joined in one number",
    scope="chip",
)
def address_is_real(device: Device, bench: Bench) -> None:
    folder = sysfs.device_folder(_address(device))
    ids = dict(optional(device.details, ["pci_vendor_id", "pci_device_id"]) or ())
    if not folder.exists() and isinstance(vendor := ids.get("pci_vendor_id"), int):
        cards = [
            other.name
            for other in sorted(folder.parent.glob("*"))
            if _text(other, "vendor") == f"{vendor:#06x}"
            and _text(other, "class").startswith(_ACCELERATOR_CLASSES)
        ]
        expect(not cards, f"one of the vendor's cards in sysfs: {listed(cards)}", folder.name)
    other_kind = _OTHER_CLASSES.get(_text(_folder(device), "class")[:4])
    expect(not other_kind, f"an accelerator at {folder.name}", other_kind)
    for file in ("vendor", "device"):
        known, reported = _text(folder, file), ids.get(f"pci_{file}_id")
        if known and reported is not None:
            seen = f"{reported:#06x}" if isinstance(reported, int) else repr(reported)
            expect(seen == known, f"the pci_{file}_id {known}, as in sysfs", seen)


@rule(
    "SYS-002",
    "The NUMA node is the one in sysfs, and the CPUs overlap those that sysfs calls local.",
    cause="another device's affinity, or a CPU mask decoded in the wrong order",
    scope="chip",
    needs=Capability.AFFINITY,
)
def affinity_agrees(device: Device, bench: Bench) -> None:
    local = _text(_folder(device), "local_cpulist")
    if (node := sysfs.numa_node(_address(device))) is None:
        raise NotSupported("sysfs names no NUMA node for the device")
    affinity = device.topology.affinity()
    expect(affinity.numa_node in (None, node), f"NUMA node {node}, as in sysfs", affinity.numa_node)
    # Not equality: a driver leaves out the CPUs that this process may not use.
    near = not local or affinity.cpus & sysfs.parse_cpu_list(local)
    expect(near, f"CPUs among {local}, as in sysfs", listed(sorted(affinity.cpus)))


@rule(
    "SYS-003",
    "The PCIe link is no wider or faster than sysfs says that it can be.",
    cause="the maximum is reported as the current value, or a constant as either",
    scope="chip",
    tries=5,  # a link retrains as the load changes
)
def link_agrees(device: Device, bench: Bench) -> None:
    folder = _folder(device)
    now, widest = (_text(folder, f"{which}_link_width") for which in ("current", "max"))
    speed = _text(folder, "max_link_speed").partition(" ")[0].removesuffix(".0")
    # A hypervisor that hides the link shows nothing, or one lane of the first generation.
    if not (widest.isdecimal() and 1 < int(widest) <= 32 and speed in _GENERATIONS):
        raise NotSupported("sysfs has no data on the link")
    limits = {
        "pcie_width_lanes": (int(now) if now.isdecimal() else 0) or int(widest),
        "pcie_max_width_lanes": int(widest),
        "pcie_generation_level": _GENERATIONS[speed],
        "pcie_max_generation_level": _GENERATIONS[speed],
    }
    for name, value in read(device, limits).items():
        expect(value <= limits[name], f"{name} of at most {limits[name]}, as in sysfs", value)
