"""NVLinks, which end at another GPU or at a switch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from gpuhal import NotSupported, PciAddress
from gpuhal.sdk import FileValue, sysfs
from gpuhal.sdk.nvml_like import NvmlLikeChip, NvmlLikeTopology, optional

_MOST_PORTS = 36
_SWITCH_TYPE, _SWITCH_CLASS = 2, "0x068000"
_REMOTE = ("nvmlDeviceGetNvLinkRemotePciInfo_v2", "nvmlDeviceGetNvLinkRemotePciInfo")
_SWITCH = "switch"

FarEnds = Counter[PciAddress | str]


class NvidiaTopology(NvmlLikeTopology):
    def __init__(self, device: NvmlLikeChip) -> None:
        super().__init__(device, _MOST_PORTS)

    def far_ends(self) -> FarEnds:
        try:
            ports = self.active_ports()
        except NotSupported:
            ports = []
        return Counter(map(self._far_end, ports))

    def count_links(self, peer: NvmlLikeChip, far_ends: Callable[[NvmlLikeChip], FarEnds]) -> int:
        ours, theirs = far_ends(self.device), far_ends(peer)
        address = peer.info.pci_address
        if address is None and ours.keys() - {_SWITCH}:
            raise NotSupported("the peer's PCI address is unknown")
        return (ours[address] if address else 0) + min(ours[_SWITCH], theirs[_SWITCH])

    def _far_end(self, port: int) -> PciAddress | str:
        kind = optional(self.device.number, "nvmlDeviceGetNvLinkRemoteDeviceType", port)
        if kind == _SWITCH_TYPE:
            return _SWITCH
        address = self.device.pci_address(_REMOTE, port)
        if kind is None:  # an older driver does not say, but the kernel knows the device's class
            pci_class = optional(FileValue(sysfs.device_folder(address) / "class", str))
            return _SWITCH if pci_class == _SWITCH_CLASS else address
        return address
