"""Calls a plugin in its worker, with a deadline, and goes on after a hang or a crash."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any

from gpuhal.host.isolation.process import Launch, Worker
from gpuhal.host.isolation.quarantine import Quarantine
from gpuhal.host.isolation.supervisor import Supervisor
from gpuhal.host.lifetime import Gate
from gpuhal.host.loading import Started, status_of
from gpuhal.host.requests import WRITES, Ref, Request, among_those_that_answered
from gpuhal.host.sampling import nothing_read, refuse_closed_sampler
from gpuhal.model.enums import PluginState
from gpuhal.model.errors import Closed, DeviceTimeout, GpuHalError
from gpuhal.model.sample import Sample

_CLOSE_SECONDS = 1
_PING_SECONDS = 0.25
_RESTART_GRACE_SECONDS = 0.7  # past the deadline, to read the other devices in a new worker
_GUILTY = 2  # strikes: two for a crash in the call's own thread, one for an unexplained death


class IsolatedChannel:
    isolated = True

    def __init__(self, launch: Launch, timeout: float, *, fork: bool = False) -> None:
        self._spec = launch.spec
        self._timeout = timeout
        self._gate = Gate()
        self._supervisor = Supervisor(launch, timeout, fork=fork)
        self._quarantine = Quarantine(self._supervisor, timeout)
        self._sampler_numbers = itertools.count()
        self._dropped: collections.deque[tuple[Ref, int]] = collections.deque()

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    def start(self, deadline: float) -> Started:
        try:
            return self._supervisor.first_start(deadline)
        except GpuHalError as error:
            advice = "check the kernel log; a driver that is only slow needs a longer timeout"
            return Started(status_of(self._spec, PluginState.FAILED, f"{error}: {advice}"))

    def call(self, request: Request) -> Any:
        waits = request.arguments[0] if request.operation == "events.wait" else 0
        (result,) = self.call_each([request], time.monotonic() + self._timeout + waits)
        if isinstance(result, GpuHalError):
            raise result
        return result

    def call_each(self, requests: Sequence[Request], deadline: float) -> list[Any]:
        results: dict[int, Any] = {}
        strikes: dict[int, int] = {}
        latest = deadline + _RESTART_GRACE_SECONDS
        while True:
            self._gate.check()
            unanswered = self._admissible(requests, results)
            if not (unanswered and self._round(unanswered, results, strikes, deadline)):
                return [results[index] for index in range(len(requests))]
            deadline = latest

    def _admissible(
        self, requests: Sequence[Request], results: dict[int, Any]
    ) -> dict[int, Request]:
        """The requests still to make. Those in quarantine get their errors in `results`."""
        unanswered = {}
        for index, request in enumerate(requests):
            if index in results:
                continue
            if refusal := self._quarantine.refusal(request):
                results[index] = refusal
            elif request.operation == "links":
                so_far = dict.fromkeys(range(index)) | results
                unanswered[index] = among_those_that_answered(request, requests, so_far)
            else:
                unanswered[index] = request
        return unanswered

    def _round(
        self,
        unanswered: dict[int, Request],
        results: dict[int, Any],
        strikes: dict[int, int],
        deadline: float,
    ) -> bool:
        """One round trip. True if the worker died, so that the rest must be asked again."""
        indices, requests = list(unanswered), list(unanswered.values())
        try:
            exchange = self._supervisor.worker(deadline).ask(requests, deadline)
        except Closed:
            raise
        except GpuHalError as error:
            for index, (ref, *_) in unanswered.items():
                results[index] = type(error)(error.message, device=ref.id if ref else None)
            return False
        for n, result in exchange.results.items():
            results[indices[n]] = result
        if exchange.complete:
            return False
        self._gate.check()
        if exchange.broken:
            death = self._supervisor.bury(exchange.worker)
            for n, thread in exchange.under_way().items():
                index, request = indices[n], requests[n]
                blame = 1 if death.thread is None else _GUILTY * (thread == death.thread)
                strikes[index] = strikes.get(index, 0) + blame
                if strikes[index] >= _GUILTY or request.operation in WRITES:
                    results[index] = self._quarantine.crashed(request, death.cause)
            return True
        stuck = exchange.under_way()
        for n in stuck:
            results[indices[n]] = self._quarantine.hung(requests[n], exchange, n)
        if not stuck:
            exchange.abandon()
        if self._is_frozen(exchange.worker):
            self._supervisor.replace(exchange.worker)
            return True
        for index, (ref, *_) in unanswered.items():
            message = f"the worker did not reach this call within {exchange.seconds:.1f} s"
            results.setdefault(index, DeviceTimeout(message, device=ref.id if ref else None))
        return False

    @staticmethod
    def _is_frozen(worker: Worker) -> bool:
        """Whether a stuck call holds the GIL, and with it every other device."""
        ping = worker.ask([Request(None, "ping")], time.monotonic() + _PING_SECONDS)
        ping.abandon()
        return not ping.complete

    def sampler(self, ref: Ref, names: tuple[str, ...]) -> RemoteSampler:
        self.free_dropped_samplers()
        number = next(self._sampler_numbers)
        sampler = RemoteSampler(self, Request(ref, "sample", (names, number)))
        sampler.drop = weakref.finalize(sampler, self._dropped.append, (ref, number))
        return sampler

    def free_dropped_samplers(self) -> None:
        """Free the worker's side of samplers that were closed or collected."""
        with contextlib.suppress(IndexError, Closed):
            for _ in range(len(self._dropped)):
                ref, number = dropped = self._dropped.popleft()
                if self._quarantine.trouble(ref):
                    self._dropped.append(dropped)
                    continue
                self.call_each([Request(ref, "drop_sampler", (number,))], self._deadline())

    def trouble(self, ref: Ref) -> GpuHalError | None:
        return self._quarantine.trouble(ref)

    def close(self) -> None:
        if not self._gate.close():
            return
        worker, troubled = self._supervisor.close(), bool(self._quarantine)
        self._quarantine.close()
        if worker is not None:
            try:
                if not troubled:
                    deadline = time.monotonic() + min(self._timeout, _CLOSE_SECONDS)
                    worker.ask([Request(None, "close")], deadline).abandon()
            finally:
                worker.end()

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout


class RemoteSampler:
    """Each read names its metrics, so that a restarted worker can prepare the sampler anew."""

    drop: weakref.finalize[Any, Any]

    def __init__(self, channel: IsolatedChannel, request: Request) -> None:
        self._channel = channel
        self._request = request
        self._closed = False

    def read(self) -> Sample:
        if self._closed:
            refuse_closed_sampler()
        try:
            sample: Sample = self._channel.call(self._request)
        except Closed:
            raise
        except GpuHalError as error:
            return nothing_read(self._request.arguments[0], error)
        return sample

    def close(self) -> None:
        self._closed = True
        self.drop()
        self._channel.free_dropped_samplers()

    def __enter__(self) -> RemoteSampler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
