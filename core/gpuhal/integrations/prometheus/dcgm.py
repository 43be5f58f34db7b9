"""A snapshot under the names, units and labels of NVIDIA's dcgm-exporter."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

from gpuhal.integrations.prometheus.series import Family, Series, chips_and_slices
from gpuhal.model.enums import MetricKind
from gpuhal.model.metrics import METRICS
from gpuhal.model.snapshot import Snapshot

# A unit's name, and the fraction that turns a base unit into it.
_SAME = "", 1, 1
_PERCENT = "percent", 100, 1
_MHZ = "MHz", 1, 10**6
_MIB = "MiB", 1, 1 << 20
_MILLIJOULES = "mJ", 1000, 1

FIELDS = {
    "temperature_celsius": ("DEV_GPU_TEMP", _SAME),
    "memory_temperature_celsius": ("DEV_MEMORY_TEMP", _SAME),
    "power_watts": ("DEV_POWER_USAGE", _SAME),
    "energy_joules": ("DEV_TOTAL_ENERGY_CONSUMPTION", _MILLIJOULES),
    "clock_sm_hertz": ("DEV_SM_CLOCK", _MHZ),
    "clock_memory_hertz": ("DEV_MEM_CLOCK", _MHZ),
    "utilization_ratio": ("DEV_GPU_UTIL", _PERCENT),
    "memory_utilization_ratio": ("DEV_MEM_COPY_UTIL", _PERCENT),
    "encoder_utilization_ratio": ("DEV_ENC_UTIL", _PERCENT),
    "decoder_utilization_ratio": ("DEV_DEC_UTIL", _PERCENT),
    "memory_used_bytes": ("DEV_FB_USED", _MIB),
    "memory_free_bytes": ("DEV_FB_FREE", _MIB),
    "memory_reserved_bytes": ("DEV_FB_RESERVED", _MIB),
    "pcie_replays_count": ("DEV_PCIE_REPLAY_COUNTER", _SAME),
    "sm_active_ratio": ("PROF_SM_ACTIVE", _SAME),
    "sm_occupancy_ratio": ("PROF_SM_OCCUPANCY", _SAME),
    "tensor_active_ratio": ("PROF_PIPE_TENSOR_ACTIVE", _SAME),
    "dram_active_ratio": ("PROF_DRAM_ACTIVE", _SAME),
}


def _family(metric: str) -> Family:
    field, (unit, _, _) = FIELDS[metric]
    spec = METRICS[metric]
    # Untyped, since the client would add `_total` to a counter's name.
    kind = "unknown" if spec.kind is MetricKind.COUNTER else "gauge"
    return Family(f"DCGM_FI_{field}", spec.meaning + (f" In {unit}." if unit else ""), kind)


def dcgm_series(snapshot: Snapshot) -> Iterator[Series]:
    chips = {device.id: device for device in snapshot.devices}
    for device in chips_and_slices(snapshot):
        chip = chips[device.parent_id or device.id]
        labels = {
            "gpu": chip.index,
            "UUID": device.id,
            "pci_bus_id": chip.pci_address and str(chip.pci_address).upper().zfill(16),
            "device": chip.device_file and PurePosixPath(chip.device_file).name,
            "modelName": chip.name,
            "Hostname": snapshot.hostname,
            "DCGM_FI_DRIVER_VERSION": chip.driver_version,
            "GPU_I_PROFILE": device.partition_profile,
        }
        for metric, (_, (_, times, over)) in FIELDS.items():
            if metric in device.metrics:
                value = round(device.metrics[metric] * times / over, 9)  # 0.07 is 7%, not 7.000…01
                yield Series(_family(metric), labels, value)
