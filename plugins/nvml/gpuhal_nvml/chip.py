"""A whole NVIDIA GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpuhal import Finding, Process
from gpuhal.sdk import Group, Row
from gpuhal.sdk.cuda import CudaRuntime
from gpuhal.sdk.nvml_like import NvmlLikeChip, NvmlLikeLibrary, optional
from gpuhal_nvml import cudart, fields
from gpuhal_nvml.binding import Binding
from gpuhal_nvml.clock import NvidiaClock
from gpuhal_nvml.facts import chip_facts
from gpuhal_nvml.memory import NvidiaMemory
from gpuhal_nvml.mig import ENGINE_COUNTS, Slice, find_slices
from gpuhal_nvml.processes import DEVICE_FILE_PREFIX, list_processes
from gpuhal_nvml.rows import chip_rows
from gpuhal_nvml.settings import chip_settings
from gpuhal_nvml.topology import NvidiaTopology

# By nvmlDeviceGpuRecoveryAction_t: the finding, and what the driver asks for in full.
_RECOVERY = {
    1: ("reset_required", ""),
    2: ("reboot_required", ""),
    3: ("reset_required", "first stop its peer-to-peer traffic"),
    4: ("reset_required", "first drain its jobs"),
    5: ("reset_required", "of its IMEX domain"),
    6: ("reset_required", "of its bus"),
    7: ("reboot_required", "of the whole system"),
}

_WHOLE_CHIP_PROFILES = (4, 3)  # the MIG profiles of seven and of four slices
_ENGINE_PROBES = {
    "decoder": "decoder_utilization_ratio",
    "encoder": "encoder_h264_capacity_ratio",
    "jpeg": "jpeg_utilization_ratio",
    "optical_flow": "optical_flow_utilization_ratio",
}


class NvidiaChip(NvmlLikeChip):
    device_file_prefix = DEVICE_FILE_PREFIX
    clock: NvidiaClock

    def __init__(self, library: NvmlLikeLibrary, index: int, binding: Binding) -> None:
        super().__init__(library, index)
        self.binding = binding
        self.clock = NvidiaClock(self)
        self.memory = NvidiaMemory(self)
        self.topology = NvidiaTopology(self)
        self.settings = chip_settings(self)
        self.runtime = CudaRuntime(lambda: self.info, cudart.libraries)

    def rows(self) -> Iterable[Row | Group]:
        return chip_rows(self)

    def processes(self) -> Sequence[Process]:
        return list_processes(self)

    def partitions(self) -> Sequence[Slice]:
        return find_slices(self)

    def facts(self) -> Mapping[str, Callable[[], Any]]:
        return {**super().facts(), **chip_facts(self)}

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        action = optional(fields.read_field, self, fields.RECOVERY_ACTION)
        if action in _RECOVERY:
            yield Finding.standard(*_RECOVERY[int(action)])

    def units(self, kind: str) -> Collection[int]:
        if kind == "graphics":
            return range(max(len(self.partitions()), 1))
        if kind == "chip_link":
            return range(int(optional(fields.read_field, self, fields.CHIP_LINK_COUNT) or 0))
        return self._engines(kind) if kind in _ENGINE_PROBES else super().units(kind)

    def _engines(self, kind: str) -> range:
        """Only a whole chip's MIG profile counts them. Without it, just the first is sure."""
        for profile in _WHOLE_CHIP_PROFILES:
            symbol = "nvmlDeviceGetGpuInstanceProfileInfo"
            if whole := optional(self.binding.call, symbol, self.handle, profile, 1):
                return range(getattr(whole, f"{ENGINE_COUNTS[kind].lower()}Count"))
        return range(len(self.metrics.read([_ENGINE_PROBES[kind]])))
