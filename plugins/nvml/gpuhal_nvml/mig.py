"""MIG slices. Each has a handle of its own, and is never found again by its index."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from ctypes import byref, c_void_p
from functools import partial
from typing import TYPE_CHECKING, Any

from gpuhal import (
    Affinity,
    Board,
    DeviceInfo,
    DriverError,
    Finding,
    NoPermission,
    Process,
)
from gpuhal.sdk import Group, Out, Row, SysfsTopology
from gpuhal.sdk.cuda import CudaRuntime
from gpuhal.sdk.nvml_like import GpmGroup, NvmlLikeDevice, Status, optional
from gpuhal_nvml import cudart
from gpuhal_nvml.processes import list_processes
from gpuhal_nvml.rows import bar1_row

if TYPE_CHECKING:
    from gpuhal_nvml.chip import NvidiaChip

# As NVIDIA's structs spell each kind of engine.
ENGINE_COUNTS = {"decoder": "Decoder", "encoder": "Encoder", "jpeg": "Jpeg", "optical_flow": "Ofa"}


_BY_INDEX = "nvmlDeviceGetMigDeviceHandleByIndex"
_MOST_SLICES = 8


def find_slices(chip: NvidiaChip) -> list[Slice]:
    if _has_no_slice(chip):
        return []
    slices = []
    for index in range(chip.number("nvmlDeviceGetMaxMigDeviceCount")):
        try:
            slices.append(Slice(chip, chip.call(_BY_INDEX, index, Out(c_void_p))))
        except (DriverError, NoPermission) as error:  # a container is refused the others' slices
            if error.code not in (Status.NOT_FOUND, Status.NO_PERMISSION):
                raise
    return slices


def _has_no_slice(chip: NvidiaChip) -> bool:
    """For every snapshot: trying each index is far quicker than asking for the mode or count."""
    look_up = getattr(chip.library.cdll, _BY_INDEX, None)
    if look_up is None:
        return True
    found, handle = byref(c_void_p()), chip.handle
    absent = Status.NOT_FOUND, Status.INVALID_ARGUMENT, Status.NOT_SUPPORTED
    return all(look_up(handle, index, found) in absent for index in range(_MOST_SLICES))


class _ChipsTopology(SysfsTopology):
    device: Slice

    def affinity(self) -> Affinity:
        return self.device.chip.topology.affinity()

    def board(self) -> Board:
        return self.device.chip.topology.board()


class Slice(NvmlLikeDevice):
    def __init__(self, chip: NvidiaChip, handle: int) -> None:
        super().__init__(chip.library)
        self.chip = chip
        self.topology = _ChipsTopology(self)
        self.runtime = CudaRuntime(lambda: self.info, cudart.libraries)
        self._first_handle = handle

    def find_handle(self) -> int:
        return self._first_handle

    def identify(self) -> DeviceInfo:
        name = optional(self.text, "nvmlDeviceGetName")
        return DeviceInfo(
            uuid=self.read_uuid(),
            name=name,
            pci_address=self.chip.info.pci_address,
            driver_version=self.chip.info.driver_version,
            partition_profile=(name or "").partition(" MIG ")[2] or optional(self._profile),
        )

    def rows(self) -> Iterable[Row | Group]:
        def fill(sample: c_void_p) -> None:
            instance = self.number("nvmlDeviceGetGpuInstanceId")
            self.chip.call("nvmlGpmMigSampleGet", instance, sample)

        profiling = GpmGroup(self, chip=self.chip, fill=fill)
        return self.memory_v2_row(), self.memory_row(), bar1_row(self), profiling

    def processes(self) -> Sequence[Process]:
        return list_processes(self)

    def facts(self) -> Mapping[str, Callable[[], Any]]:
        return {
            "nvidia.gpu_instance_id": partial(self.number, "nvmlDeviceGetGpuInstanceId"),
            "nvidia.compute_instance_id": partial(self.number, "nvmlDeviceGetComputeInstanceId"),
            "nvidia.sm_count": lambda: self._attributes().multiprocessorCount,
        }

    def findings(self) -> Iterator[Finding]:
        """Whatever ails the chip ails its slices."""
        yield from self.chip.health().findings

    def units(self, kind: str) -> Collection[int]:
        if kind not in ENGINE_COUNTS:
            return (0,) if kind == "graphics" else ()
        return range(getattr(optional(self._attributes), f"shared{ENGINE_COUNTS[kind]}Count", 0))

    def _attributes(self) -> Any:
        return self.chip.binding.call("nvmlDeviceGetAttributes", self.handle)

    def _profile(self) -> str:
        """For drivers that leave it out of the name."""
        found = self._attributes()
        whole, part = found.gpuInstanceSliceCount, found.computeInstanceSliceCount
        return f"{f'{part}c.' if part < whole else ''}{whole}g.{-(-found.memorySizeMB // 1024)}gb"
