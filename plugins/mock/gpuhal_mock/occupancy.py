"""Who holds a chip's memory."""

from __future__ import annotations

import os

from gpuhal import DriverError, OutOfMemory, Process, sdk
from gpuhal_mock.changes import Change
from gpuhal_mock.layout import Seat


def _has_exited(pid: int) -> bool:
    return pid != os.getpid() and os.path.isdir("/proc/self") and not os.path.isdir(f"/proc/{pid}")


class Occupancy:
    """Simulated processes, and real ones that allocate through the runtime.

    A `partition` is a slice's position, or None for the whole chip.
    """

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self.simulated: list[Change] = []
        self._allocated: dict[tuple[int | None, int], int] = {}

    def capacity_bytes(self, partition: int | None) -> int:
        if partition is None:
            return (self._seat.model.memory_mib - self._seat.model.reserved_mib) * sdk.MIB
        return self._seat.slices[partition].memory_mib * sdk.MIB

    def used_bytes(self, partition: int | None) -> int:
        return sum(size for _, size, _ in self._holdings(partition))

    def free_bytes(self, partition: int | None) -> int:
        return self.capacity_bytes(partition) - self.used_bytes(partition)

    def processes(self, partition: int | None) -> list[Process]:
        found: dict[int, tuple[int, str | None]] = {}
        for pid, size, name in self._holdings(partition):
            earlier_size, earlier_name = found.get(pid, (0, None))
            found[pid] = earlier_size + size, earlier_name or name
        sized = self._seat.model.has("process_memory")
        return [
            Process(pid, size if sized else None, name=name, kind="compute")
            for pid, (size, name) in found.items()
        ]

    def check_room(self, partition: int | None, pid: int, size: int, compute_mode: str) -> None:
        others = any(holder != pid for holder, _, _ in self._holdings(partition))
        if compute_mode == "prohibited" or (compute_mode == "exclusive_process" and others):
            raise DriverError(f"the compute mode is {compute_mode}")
        if size > (free := self.free_bytes(partition)):
            raise OutOfMemory(f"{size} bytes do not fit: {free} are free")

    def allocate(self, partition: int | None, pid: int, size: int) -> None:
        """A negative size gives memory back."""
        if (held := self._allocated.pop((partition, pid), 0) + size) > 0:
            self._allocated[partition, pid] = held

    def _holdings(self, partition: int | None) -> list[tuple[int, int, str | None]]:
        for key in [key for key in self._allocated if _has_exited(key[1])]:
            del self._allocated[key]
        return [
            (each.options["pid"], each.options["memory_bytes"], each.options.get("name"))
            for each in self.simulated
            if partition in (None, each.partition)
        ] + [
            (pid, size, None)
            for (where, pid), size in self._allocated.items()
            if partition in (None, where)
        ]
