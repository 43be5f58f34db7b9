"""Calls that hung or crashed, and finding out when they work again.

A call is tried again in a spare worker, so a fault that remains costs the other devices nothing.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

from attrs import define

from gpuhal.host.isolation.process import Exchange
from gpuhal.host.isolation.supervisor import Supervisor
from gpuhal.host.requests import WRITES, Ref, Request
from gpuhal.model.errors import DeviceTimeout, DriverError, GpuHalError

_FIRST_RETRY_AFTER_CRASH_SECONDS = 0.5
_FIRST_RETRY_AFTER_HANG_SECONDS = 5
_LONGEST_RETRY_SECONDS = 30

# What a case blocks: a device's position, an operation, or both. None stands for any.
Scope = tuple[int | None, str | None]


@define(eq=False)
class _Case:
    request: Request
    message: str
    delay: float
    due: float
    stuck_in: tuple[Exchange, int] | None = None

    def error(self, ref: Ref | None) -> GpuHalError:
        kind = DeviceTimeout if self.stuck_in else DriverError
        return kind(self.message, device=ref.id if ref else None)

    def has_returned(self) -> bool:
        if self.stuck_in is None:
            return False
        exchange, index = self.stuck_in
        exchange.collect(0)
        return index in exchange.results


def _peers(request: Request) -> Iterator[Ref]:
    return (argument for argument in request.arguments if isinstance(argument, Ref))


def _own_scope(request: Request) -> Scope:
    return request.ref.position if request.ref else None, request.operation


class Quarantine:
    def __init__(self, supervisor: Supervisor, timeout: float) -> None:
        self._supervisor = supervisor
        self._timeout = timeout
        self._cases: dict[Scope, _Case] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._retrying = False

    def __bool__(self) -> bool:
        return bool(self._cases)

    def refusal(self, request: Request) -> GpuHalError | None:
        """The error to raise at once in place of making this call, if there is one."""
        if not self._cases:
            return None
        peers = () if request.operation == "links" else _peers(request)
        devices = [(ref.position, None) for ref in (request.ref, *peers) if ref is not None]
        case = next(filter(None, map(self._open_case, [_own_scope(request), *devices])), None)
        return case.error(request.ref) if case else None

    def trouble(self, ref: Ref) -> GpuHalError | None:
        cases = (self._open_case(scope) for scope in list(self._cases) if scope[0] == ref.position)
        return next(
            (case.error(ref) for case in cases if case and not any(_peers(case.request))), None
        )

    def hung(self, request: Request, exchange: Exchange, index: int) -> GpuHalError:
        # A call about several devices does not show which of them is stuck.
        about_one = request.ref is not None and not any(_peers(request))
        scope = _own_scope(request)
        message = f"{request.operation} did not return within {exchange.seconds:.1f} s"
        delay = _FIRST_RETRY_AFTER_HANG_SECONDS
        case = _Case(request, message, delay, time.monotonic() + delay, (exchange, index))
        return self._admit((scope[0], None) if about_one else scope, case)

    def crashed(self, request: Request, cause: str) -> GpuHalError:
        message = f"the worker {cause} in {request.operation}"
        delay = _FIRST_RETRY_AFTER_CRASH_SECONDS
        case = _Case(request, message, delay, time.monotonic() + delay)
        if request.operation in WRITES:
            return case.error(request.ref)
        return self._admit(_own_scope(request), case)

    def close(self) -> None:
        with self._lock:
            cases, self._cases = self._cases, {}
        self._wake.set()
        for case in cases.values():
            if case.stuck_in:
                case.stuck_in[0].abandon()

    def _open_case(self, scope: Scope) -> _Case | None:
        case = self._cases.get(scope)
        if case is not None and case.has_returned():
            self._discharge(scope, case)
            return None
        return case

    def _discharge(self, scope: Scope, case: _Case) -> None:
        with self._lock:
            if self._cases.get(scope) is case:
                del self._cases[scope]
            others = {other.stuck_in[0] for other in self._cases.values() if other.stuck_in}
        if case.stuck_in and case.stuck_in[0] not in others:
            case.stuck_in[0].abandon()

    def _admit(self, scope: Scope, case: _Case) -> GpuHalError:
        with self._lock:
            kept = self._cases.setdefault(scope, case)
            if not self._retrying:
                self._retrying = True
                arguments = weakref.ref(self), self._wake
                threading.Thread(target=_retry, args=arguments, name="gpuhal", daemon=True).start()
        if kept is not case:
            self._discharge(scope, case)
        self._wake.set()
        return case.error(case.request.ref)

    def retry_what_is_due(self) -> float | None:
        """Try one case. Gives the time until the next is due, or None when there are no more."""
        with self._lock:
            if not self._cases:
                self._retrying = False
                return None
            scope, case = min(self._cases.items(), key=lambda item: item[1].due)
        if case.due > time.monotonic():
            return case.due - time.monotonic()
        if self._open_case(scope) is case and self._works_again(case.request):
            if case.stuck_in and not case.has_returned():
                # The others that it held stay set aside until each has passed its own retry.
                self._supervisor.replace(case.stuck_in[0].worker)
            self._discharge(scope, case)
        case.delay = min(case.delay * 2, _LONGEST_RETRY_SECONDS)
        case.due = time.monotonic() + case.delay
        return 0

    def _works_again(self, request: Request) -> bool:
        if request.operation in WRITES:  # never made twice
            request = Request(request.ref, "health")
        with contextlib.suppress(GpuHalError, OSError), contextlib.ExitStack() as after:
            spare = self._supervisor.spare()
            after.callback(spare.starting.abandon)
            after.callback(spare.end)
            patience = time.monotonic() + self._timeout + _FIRST_RETRY_AFTER_HANG_SECONDS
            if self._supervisor.await_start(spare, patience).device_count:
                exchange = spare.ask([request], time.monotonic() + self._timeout)
                exchange.abandon()
                return exchange.complete
        return False


def _retry(reference: weakref.ref[Quarantine], wake: threading.Event) -> None:
    # Held weakly, so that a host that is dropped unclosed still goes, and its workers with it.
    while (quarantine := reference()) is not None:
        wake.clear()
        if (pause := quarantine.retry_what_is_due()) is None:
            return
        del quarantine
        wake.wait(max(pause, 0))
