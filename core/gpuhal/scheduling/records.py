"""What a ledger keeps. These fields are its stored format: add to them, with a default, only."""

from __future__ import annotations

from datetime import datetime

from attrs import frozen

from gpuhal.model.records import DeviceInfo
from gpuhal.scheduling.holders import Holder


@frozen(kw_only=True)
class Booking:
    """One device of a lease."""

    id: str
    memory_bytes: int = 0
    name: str | None = None
    index: int | None = None
    parent_id: str | None = None
    simulated: bool = False  # a replayed machine has the real one's UUIDs, but not its leases
    untraced_bytes: int = 0  # in use, when it was booked, by no process that could be seen


@frozen(kw_only=True)
class LeaseRecord:
    """Who has what. The lease lasts while any of its holders lives."""

    id: str
    devices: tuple[Booking, ...]
    exclusive: bool
    holders: tuple[Holder, ...]
    acquired_at: datetime
    uid: int | None = None
    label: str | None = None


@frozen(kw_only=True)
class Waiter:
    """A request in the queue, and the devices that later requests must leave to it."""

    id: str
    claims: tuple[str, ...]  # as `claim_on` spells them
    holders: tuple[Holder, ...]
    renewed_at: float


def claim_on(device: DeviceInfo) -> str:
    return f"simulated:{device.id}" if device.simulated else device.id
