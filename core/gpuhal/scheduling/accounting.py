"""Squares the memory that leases were promised with the memory that is seen in use.

Free memory already lacks what a lease's job has allocated, so only the rest of its promise is
still owed. Counting the whole promise would waste the device, and counting none overbook it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.scheduling.candidates import memory_of, with_partitions
from gpuhal.scheduling.holders import ancestry, is_local
from gpuhal.scheduling.records import Booking, LeaseRecord


def booking_of(device: DeviceSnapshot, memory_bytes: int) -> Booking:
    return Booking(
        id=device.id,
        memory_bytes=memory_bytes,
        name=device.name,
        index=device.index,
        parent_id=device.parent_id,
        simulated=device.simulated,
        untraced_bytes=_use_of(device)[1],
    )


def taken(snapshot: Snapshot, leases: Iterable[LeaseRecord]) -> tuple[set[str], dict[str, int]]:
    """The ids of the busy devices, and the bytes still owed on each leased one."""
    devices = {(each.id, each.simulated): each for each, _ in with_partitions(snapshot)}
    busy, booked = set(), dict[tuple[str, bool], list[tuple[LeaseRecord, Booking]]]()
    for lease in leases:
        for booking in lease.devices:
            if (key := (booking.id, booking.simulated)) in devices:
                booked.setdefault(key, []).append((lease, booking))
                busy |= {booking.id} if lease.exclusive else set()
            # A chip whose partitions could not be listed this time only looks whole.
            chip = devices.get((booking.parent_id or "", booking.simulated))
            if chip and not chip.partitions:
                busy.add(chip.id)
    return busy, {key[0]: _owed(devices[key], each) for key, each in booked.items()}


def _owed(device: DeviceSnapshot, booked: Sequence[tuple[LeaseRecord, Booking]]) -> int:
    owed = [booking.memory_bytes for _, booking in booked]
    promised = sum(owed)
    if not promised:
        return 0
    traced, untraced = _use_of(device)
    holders = [{each.pid for each in lease.holders if is_local(each)} for lease, _ in booked]
    for line, size in traced:
        nearest = next((pid for pid in line if any(pid in pids for pids in holders)), None)
        for n, pids in enumerate(holders):
            paid = min(size, owed[n]) if nearest in pids else 0
            owed[n], size = owed[n] - paid, size - paid
    # In a container a driver's pids may mean nothing. Use that has appeared since the oldest
    # lease was granted is then taken for the leases' own. Not so on host RAM, which all use.
    appeared = 0 if device.memory_shared else max(0, untraced - booked[0][1].untraced_bytes)
    # The process list is read after the free memory, and may be ahead of it.
    return max(0, sum(owed) - appeared, promised - _used(device))


def _use_of(device: DeviceSnapshot) -> tuple[list[tuple[list[int], int]], int]:
    """The ancestry and memory of each process that can be seen, and the memory in use besides."""
    lines = [(list(ancestry(it.pid)), it.memory_bytes or 0) for it in device.processes or ()]
    traced = [(line, size) for line, size in lines if line]
    return traced, max(0, _used(device) - sum(size for _, size in traced))


def _used(device: DeviceSnapshot) -> int:
    capacity, free = memory_of(device)
    return (capacity or 0) - (free or 0)
