"""The vendor-neutral names in `Device.details()`. A plugin's own names carry its prefix."""

from collections.abc import Mapping

from gpuhal.model.frozen import FrozenDict

DETAILS: Mapping[str, str] = FrozenDict(
    {
        "architecture": "The chip's architecture, as the vendor names it.",
        "brand": "The product line.",
        "board_part_number": "The board's part number.",
        "pci_vendor_id": "The PCI vendor id, as an integer.",
        "pci_device_id": "The PCI device id, as an integer.",
        "pci_subsystem_id": "The PCI subsystem id, as an integer.",
        "native_index": "The device's position in its vendor's library.",
        "minor_number": "The minor number of the device file.",
        "core_count": "The number of compute cores.",
        "compute_capability": "The CUDA compute capability, as `major.minor`.",
        "cuda_version": "The newest CUDA version that the driver supports, as `major.minor`.",
        "vbios_version": "The version of the video BIOS.",
        "firmware_versions": "The version of each object in the board's InfoROM, by name.",
        "firmware_checksum": "A checksum of the configuration in the InfoROM.",
        "bridge_chips": "The bridge chips on the board: `type` and `firmware_version` of each.",
        "display_attached": "Whether a display is plugged in.",
        "display_active": "Whether the device drives a display.",
        "power_management": "Whether the device manages its power.",
        "partition_mode": "Whether the device is set to be partitioned (MIG mode).",
        "boost_limit_hertz": "The highest boost clock that the vendor promises, by domain.",
        "supported_throttle_reasons": "The throttle reasons that the device can report.",
        "encoder_sessions": "The open video encoding sessions.",
        "recent_samples": "The driver's own history, by metric: a list of `[time, value]`.",
    }
)
