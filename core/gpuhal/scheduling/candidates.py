"""The devices that a job could be given, each with what is left of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from attrs import evolve, frozen

from gpuhal.model.enums import HealthState
from gpuhal.model.errors import NoSuchDevice
from gpuhal.model.lookup import DeviceKey, find_device
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.scheduling.records import claim_on

MEMORY_METRICS = tuple(f"memory_{part}_bytes" for part in ("total", "reserved", "used", "free"))


@frozen(kw_only=True, eq=False)
class Candidate:
    """A chip, or a partition of `chip`. A size of None is not known."""

    device: DeviceSnapshot
    chip: DeviceSnapshot
    capacity_bytes: int | None
    room_bytes: int | None
    allowed: bool
    failed: bool
    busy: bool
    shared: bool
    awaited: bool

    @property
    def family(self) -> tuple[str, str]:
        """Devices that one job can use together have the same."""
        return self.device.vendor, self.device.plugin

    def emptied(self) -> Candidate:
        """As it would be with no job on it."""
        return evolve(self, room_bytes=self.capacity_bytes, busy=False, shared=False, awaited=False)


def with_partitions(snapshot: Snapshot) -> Iterator[tuple[DeviceSnapshot, DeviceSnapshot]]:
    """Every chip and every partition, each beside its chip."""
    return ((each, chip) for chip in snapshot.devices for each in (chip, *chip.partitions))


def candidates_of(
    snapshot: Snapshot,
    *,
    busy: Collection[str] = (),
    promised: Mapping[str, int],
    allowed: Collection[str] | None = None,
    awaited: Collection[str] = (),
) -> list[Candidate]:
    devices = list(with_partitions(snapshot))
    # Devices that use the host's RAM draw on one store, so a promise on one binds them all.
    promised_of_host = sum(promised.get(each.id, 0) for each, _ in devices if each.memory_shared)
    found = []
    for device, chip in devices:
        ids = {device.id, chip.id}
        capacity, free = memory_of(device)
        owed = promised_of_host if device.memory_shared else promised.get(device.id, 0)
        found.append(
            Candidate(
                device=device,
                chip=chip,
                capacity_bytes=capacity,
                room_bytes=None if free is None else max(0, free - owed),
                allowed=allowed is None or not ids.isdisjoint(allowed),
                failed=HealthState.FAILED in (device.health.state, chip.health.state),
                busy=any(each in busy for each in ids),
                shared=any(each in promised for each in ids),
                awaited=claim_on(device) in awaited,
            )
        )
    return found


def memory_of(device: DeviceSnapshot) -> tuple[int | None, int | None]:
    """The bytes that jobs could have in all, and those that are free now."""
    total, reserved, used, free = map(device.metrics.get, MEMORY_METRICS)
    if free is None and total is not None:
        free = max(0, total - (reserved or 0) - (used or 0))
    if free is None:
        return None, None
    if used is None and total is not None:
        used = max(0, total - (reserved or 0) - free)
    return int(free + (used or 0)), int(free)


def find(snapshot: Snapshot, key: DeviceKey) -> DeviceSnapshot:
    chips = snapshot.devices
    return find_device(key, chips, lambda: (each for chip in chips for each in chip.partitions))


def ids_here(snapshot: Snapshot, keys: Iterable[DeviceKey]) -> dict[DeviceKey, str]:
    """The id that each key names. Text that names nothing may be a device that has gone."""
    ids = {each.id for each, _ in with_partitions(snapshot)}
    found: dict[DeviceKey, str] = {}
    for key in keys:
        try:
            found[key] = str(key) if key in ids else find(snapshot, key).id
        except NoSuchDevice:
            if isinstance(key, int) or any(it.lower().startswith(str(key).lower()) for it in ids):
                raise
    return found


def check_snapshot(snapshot: Snapshot) -> None:
    """A host makes ids unique, but a file written by hand may not, and would overbook a device."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(
            "expected a Snapshot, from host.snapshot() or Snapshot.from_json(), "
            f"not a {type(snapshot).__name__}"
        )
    for id_, count in Counter(each.id for each, _ in with_partitions(snapshot)).items():
        if count > 1:
            raise ValueError(f"{count} devices of the snapshot have the id {id_!r}")
