from __future__ import annotations

import re
from ctypes import Structure, c_ulonglong

from attrs import evolve

from gpuhal import ErrorCounts, MemoryUsage, NotSupported, RemappedRows, RetiredPages
from gpuhal.sdk import Out, TableMemory
from gpuhal.sdk.nvml_like import U32, U64, NvmlLikeDevice, optional

# NVML has no call that says so: these chips have no memory but the host's.
_SHARES_HOST_MEMORY = re.compile(r"\b(GB10|Tegra|Xavier|Orin|Thor|nvgpu)\b")

_BY_LOCATION = "nvmlDeviceGetMemoryErrorCounter"
_LOCATIONS = (
    *("l1_cache", "l2_cache", "dram", "register_file"),
    *("texture_memory", "texture_shared_memory", "cbu", "sram"),
)


class _DetailedCounts(Structure):
    _fields_ = tuple((location, c_ulonglong) for location in _LOCATIONS[:4])


class NvidiaMemory(TableMemory):
    device: NvmlLikeDevice

    def usage(self) -> MemoryUsage:
        self.shared = bool(_SHARES_HOST_MEMORY.search(self.device.info.name or ""))
        return super().usage()

    def error_counts(self, lifetime: bool = False) -> ErrorCounts:
        return evolve(
            super().error_counts(lifetime),
            corrected_by_location=self._by_location(0, int(lifetime)),
            uncorrected_by_location=self._by_location(1, int(lifetime)),
        )

    def retired_pages(self) -> RetiredPages:
        corrected, uncorrected = (
            self.device.numbers("nvmlDeviceGetRetiredPages", c_ulonglong, cause) for cause in (0, 1)
        )
        pending = optional(self.device.number, "nvmlDeviceGetRetiredPagesPendingStatus")
        return RetiredPages(
            corrected=len(corrected),
            uncorrected=len(uncorrected),
            pending=None if pending is None else pending > 0,
            corrected_addresses=corrected,
            uncorrected_addresses=uncorrected,
        )

    def remapped_rows(self) -> RemappedRows:
        rows = self.device.call("nvmlDeviceGetRemappedRows", U32, U32, U32, U32)
        if 0xFFFF_FFFF in rows:
            raise NotSupported("the driver has no value for it")
        return RemappedRows(
            corrected=rows[0], uncorrected=rows[1], pending=rows[2] > 0, failed=rows[3] > 0
        )

    def _by_location(self, kind: int, span: int) -> dict[str, int]:
        call = self.device.call
        if self.device.library.has(_BY_LOCATION):
            counts = {
                location: optional(call, _BY_LOCATION, kind, span, number, U64)
                for number, location in enumerate(_LOCATIONS)
            }
        else:
            older = optional(
                call, "nvmlDeviceGetDetailedEccErrors", kind, span, Out(_DetailedCounts)
            )
            counts = {location: getattr(older, location, None) for location in _LOCATIONS}
        return {
            name: count for name, count in counts.items() if count is not None and count < 2**62
        }
