"""Calls that hung or crashed, and finding out when they work again.

A call is tried again in a spare worker, so a fault that remains costs the other devices nothing.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Mapping

from gpuhal.host.isolation.exchange import Exchange, Worker
from gpuhal.host.isolation.supervisor import Supervisor
from gpuhal.host.requests import WRITES, Ref, Request
from gpuhal.model.errors import DeviceTimeout, DriverError, GpuHalError

_FIRST_RETRY_SECONDS = 0.5
_FIRST_RETRY_AFTER_HANG_SECONDS = 5
_LONGEST_RETRY_SECONDS = 10
_BYSTANDER_RETRY_LIMIT_SECONDS = 1  # so that the real culprit does not keep the others waiting


def _devices(request: Request) -> frozenset[int]:
    return frozenset(it.position for it in (request.ref, *request.arguments) if isinstance(it, Ref))


class _Case:
    """A call that was set aside. It blocks the same operation on the same devices."""

    def __init__(
        self,
        request: Request,
        message: str,
        stuck_in: tuple[Exchange, int] | None = None,
        *,
        bystander: bool = False,
    ) -> None:
        self.request = request
        self.stuck_in = stuck_in
        self.devices = _devices(request)
        # A hang blocks its whole device, but one about several does not show which is stuck.
        self.operation = None if stuck_in and len(self.devices) == 1 else request.operation
        self.key = self.devices, self.operation
        self.bystander = bystander  # it may only have waited for a lock, so it is retried at once
        self._delay = _FIRST_RETRY_AFTER_HANG_SECONDS if stuck_in else _FIRST_RETRY_SECONDS
        self.due = time.monotonic() + (0 if bystander else self._delay)
        self._message = message

    def error(self, ref: Ref | None) -> GpuHalError:
        kind = DeviceTimeout if self.stuck_in else DriverError
        return kind(self._message, device=ref.id if ref else None)

    def has_returned(self) -> bool:
        if self.stuck_in is None:
            return False
        exchange, index = self.stuck_in
        exchange.collect(0)
        return index in exchange.results

    def postpone(self) -> None:
        if not self.bystander:
            self._delay = min(self._delay * 2, _LONGEST_RETRY_SECONDS)
        self.bystander = False
        self.due = time.monotonic() + self._delay


class Quarantine:
    def __init__(self, supervisor: Supervisor, timeout: float) -> None:
        self._supervisor = supervisor
        self._timeout = timeout
        self._cases: dict[object, _Case] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._retrying = self._closed = False

    def __bool__(self) -> bool:
        return bool(self._cases)

    def refusal(self, request: Request) -> GpuHalError | None:
        """The error to raise at once in place of making this call, if there is one."""
        if not self._cases:
            return None
        devices = _devices(request)
        for case in self._all():
            blocks = case.devices <= devices and case.operation in (None, request.operation)
            if blocks and self._is_open(case):
                return case.error(request.ref)
        return None

    def trouble(self, ref: Ref) -> GpuHalError | None:
        cases = (case for case in self._all() if case.devices == {ref.position})
        return next((case.error(ref) for case in cases if self._is_open(case)), None)

    def hung(
        self, exchange: Exchange, stuck: Mapping[int, Request], frozen: bool
    ) -> dict[int, GpuHalError]:
        """Set aside the calls that are stuck in an exchange, given oldest first."""
        # Only a worker's first stuck call is surely to blame, and in a frozen one not even that.
        bystander = frozen or any(it.worker is exchange.worker for it in self._exchanges())
        cases = {}
        for n, request in stuck.items():
            message = f"{request.operation} did not return within {exchange.seconds:.1f} s"
            cases[n] = _Case(request, message, (exchange, n), bystander=bystander)
            bystander = True
        self._admit(*cases.values())
        self._abandon_if_unneeded(exchange)
        return {n: case.error(case.request.ref) for n, case in cases.items()}

    def crashed(self, request: Request, cause: str) -> GpuHalError:
        case = _Case(request, f"the worker {cause} in {request.operation}")
        if request.operation not in WRITES:
            self._admit(case)
        return case.error(request.ref)

    def close(self) -> None:
        with self._lock:
            exchanges, self._cases, self._closed = self._exchanges(), {}, True
        self._wake.set()
        for exchange in exchanges:
            exchange.abandon()

    def retry_what_is_due(self) -> float | None:
        """Gives the time to wait before calling again, or None when no case is left."""
        with self._lock:
            if not self._cases:
                self._retrying = False
                return None
            cases, now = sorted(self._all(), key=lambda case: case.due), time.monotonic()
        if due := [case for case in cases if case.due <= now and self._is_open(case)]:
            self._retry_in_a_spare(due)
        return 0 if due else cases[0].due - now

    def _all(self) -> list[_Case]:
        return list(self._cases.values())

    def _exchanges(self) -> set[Exchange]:
        return {case.stuck_in[0] for case in self._all() if case.stuck_in}

    def _is_open(self, case: _Case) -> bool:
        if case.has_returned():
            self._discharge(case)
            return False
        return True

    def _admit(self, *cases: _Case) -> None:
        with self._lock:
            for case in () if self._closed else cases:
                self._cases.setdefault(case.key, case)
            if self._cases and not self._retrying:
                arguments = weakref.ref(self), self._wake
                threading.Thread(target=_retry, args=arguments, name="gpuhal", daemon=True).start()
                self._retrying = True
        self._wake.set()

    def _discharge(self, case: _Case) -> None:
        with self._lock:
            if self._cases.get(case.key) is case:
                del self._cases[case.key]
        if case.stuck_in:
            self._abandon_if_unneeded(case.stuck_in[0])

    def _abandon_if_unneeded(self, exchange: Exchange) -> None:
        if exchange not in self._exchanges():
            exchange.abandon()

    def _retry_in_a_spare(self, cases: list[_Case]) -> None:
        """Try the cases in turn until one fails, which costs the spare."""
        failed = cases
        with contextlib.suppress(GpuHalError, OSError), contextlib.ExitStack() as after:
            spare = self._supervisor.spare()
            after.callback(spare.starting.abandon)
            after.callback(spare.end)
            patience = time.monotonic() + self._timeout + _FIRST_RETRY_AFTER_HANG_SECONDS
            if self._supervisor.await_start(spare, patience).device_count:
                for case in cases:
                    failed = [case]
                    if not self._works_in(spare, case):
                        break
                    self._acquit(case)
        for case in failed:
            case.postpone()

    def _works_in(self, spare: Worker, case: _Case) -> bool:
        request, seconds = case.request, self._timeout
        if request.operation in WRITES:  # never made twice
            request = Request(request.ref, "health")
        if case.bystander:
            seconds = min(seconds, _BYSTANDER_RETRY_LIMIT_SECONDS)
        exchange = spare.ask([request], time.monotonic() + seconds)
        exchange.abandon()
        return exchange.complete

    def _acquit(self, case: _Case) -> None:
        if case.stuck_in and not case.has_returned():
            # The others that it held stay set aside until each has passed its own retry.
            self._supervisor.retire(case.stuck_in[0].worker)
        self._discharge(case)
        for other in self._all():
            if case.devices <= other.devices:  # their fault may have passed too
                other.due = min(other.due, time.monotonic())


def _retry(reference: weakref.ref[Quarantine], wake: threading.Event) -> None:
    # Held weakly, so that a host that is dropped unclosed still goes, and its workers with it.
    while (quarantine := reference()) is not None:
        wake.clear()
        if (pause := quarantine.retry_what_is_due()) is None:
            return
        del quarantine
        wake.wait(max(pause, 0))
