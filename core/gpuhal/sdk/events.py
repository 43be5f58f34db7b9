from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque

from gpuhal.model.enums import EventKind
from gpuhal.model.errors import DeviceLost, DeviceTimeout, GpuHalError
from gpuhal.model.records import Event

_BACKLOG = 1024


class EventQueue(ABC):
    """The `Events` part of a device. Health and waiters share it, and neither robs the other."""

    def __init__(self) -> None:
        self._backlog: deque[Event] = deque(maxlen=_BACKLOG)
        self._xids: Counter[int] = Counter()
        self._polling = threading.Lock()

    @abstractmethod
    def supported(self) -> frozenset[EventKind]: ...

    @abstractmethod
    def poll(self, timeout: float) -> Event | None:
        """Take the driver's next event, waiting no longer than this. One thread calls at a time."""

    def wait(self, timeout: float | None = None) -> Event | None:
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        while True:
            slice_seconds = min(max(deadline - time.monotonic(), 0), 0.1)
            if not self._backlog and self._polling.acquire(timeout=slice_seconds):
                try:
                    self._take(0 if self._backlog else slice_seconds)
                finally:
                    self._polling.release()
            try:
                return self._backlog.popleft()
            except IndexError:
                if time.monotonic() >= deadline:
                    return None

    def xids(self) -> dict[int, int]:
        """How often each Xid came since the last `acknowledge`. It never waits."""
        if self._polling.acquire(blocking=False):  # else a waiter is taking them in
            try:
                for _ in range(_BACKLOG):
                    if not self._take(0):
                        break
            except GpuHalError as error:
                # A poll that fails must not make a device with known Xids look healthy.
                if not self._xids or isinstance(error, DeviceLost | DeviceTimeout):
                    raise
            finally:
                self._polling.release()
        return dict(self._xids)

    def acknowledge(self) -> None:
        self.xids()
        self._xids.clear()

    def _take(self, timeout: float) -> bool:
        event = self.poll(timeout)
        if event is None:
            return False
        if event.kind == EventKind.XID and event.code is not None:
            self._xids[event.code] += 1
        self._backlog.append(event)
        return True
