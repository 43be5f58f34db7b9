"""A simulated device's events."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import TYPE_CHECKING

from gpuhal import Event, EventKind, sdk
from gpuhal_mock.chip import Chip
from gpuhal_mock.machine import POLL_SECONDS

if TYPE_CHECKING:
    from gpuhal_mock.device import SimulatedDevice


class SimulatedEvents(sdk.EventQueue):
    """Each host sees every event since the machine started, once.

    How far a host has read is kept in the timeline, where a restarted worker finds it again.
    """

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__()
        self._device = device
        self._host = os.environ.get("GPUHAL_OPENED_AT", "")[:64] or os.urandom(8).hex()

    def supported(self) -> frozenset[EventKind]:
        has_ecc = self._device.chip.model.has("ecc")
        return frozenset(EventKind if has_ecc else (EventKind.XID, EventKind.CLOCK))

    def poll(self, timeout: float) -> Event | None:
        deadline = time.monotonic() + timeout
        while (event := self._device.call("events", self._next)) is None:
            if (left := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(left, 2 * POLL_SECONDS))
        return event

    def xids(self) -> dict[int, int]:
        # From the faults in force, so that recovery restores health. Losing a chip hides none.
        with self._device.machine:
            chip = self._device.chip
            since = self._position(chip, "acknowledged")
            return Counter(xid.options["code"] for xid, n in chip.xids.items() if n >= since)

    def acknowledge(self) -> None:
        with self._device.machine:
            self._mark("acknowledged", len(self._device.chip.events))

    def _next(self, chip: Chip) -> Event | None:
        chip.settle()
        position = self._position(chip, "read")
        if position >= len(chip.events):
            return None
        self._mark("read", position + 1)
        return chip.events[position]

    def _position(self, chip: Chip, what: str) -> int:
        return chip.bookmarks.get(f"{what} {self._host}", 0)

    def _mark(self, what: str, position: int) -> None:
        entry = self._device.entry("bookmark", name=f"{what} {self._host}", position=position)
        self._device.machine.submit(entry)
