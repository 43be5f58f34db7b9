"""Calls a plugin in its worker, with a deadline, and goes on after a hang or a crash."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpuhal.host.isolation.exchange import STOPPED, Exchange, Worker
from gpuhal.host.isolation.process import Launch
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
_NOT_REACHED = "the time ran out before the worker reached this call"
_RESTART_GRACE_SECONDS = 0.8  # past the deadline, to read the other devices in a new worker


class IsolatedChannel:
    isolated = True

    def __init__(self, launch: Launch, timeout: float, *, fork: bool = False) -> None:
        self._spec, self._reap = launch.spec, launch.reap
        self._timeout = timeout
        self._gate = Gate()
        self._supervisor = Supervisor(launch, timeout, fork=fork)
        self._quarantine = Quarantine(self._supervisor, timeout)
        self._sampler_numbers = itertools.count()
        self._dropped: collections.deque[Request] = collections.deque()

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
        suspects: list[int] = []  # under way at a death that left no trace; each is asked alone
        latest = deadline + _RESTART_GRACE_SECONDS
        while len(results) < len(requests):
            self._gate.check()
            if asked := self._admissible(requests, results):
                suspects = [index for index in suspects if index in asked]
                if suspects:
                    asked = {suspects[-1]: asked[suspects[-1]]}
                results |= self._round(asked, suspects, deadline)
            deadline = min(max(deadline, time.monotonic() + _RESTART_GRACE_SECONDS), latest)
        return [results[index] for index in range(len(requests))]

    def _admissible(
        self, requests: Sequence[Request], results: dict[int, Any]
    ) -> dict[int, Request]:
        """The requests still to make. Those in quarantine get their errors in `results`."""
        unanswered = {}
        for index, request in enumerate(requests):
            if index in results:
                continue
            if request.operation == "links":
                so_far = dict.fromkeys(range(index)) | results
                request = among_those_that_answered(request, requests, so_far)
            if refusal := self._quarantine.refusal(request):
                results[index] = refusal
            else:
                unanswered[index] = request
        return unanswered

    def _round(
        self, asked: dict[int, Request], suspects: list[int], deadline: float
    ) -> dict[int, Any]:
        """One round trip. What it leaves out must be asked again, of a new worker."""
        indices, requests = list(asked), list(asked.values())
        try:
            if time.monotonic() >= deadline:
                return _failing(asked, DeviceTimeout(_NOT_REACHED))
            exchange, frozen = _ask(self._supervisor.worker(deadline), requests, deadline)
        except Closed:
            raise
        except GpuHalError as error:
            return _failing(asked, error)
        results = {indices[n]: result for n, result in exchange.results.items()}
        if exchange.complete:
            return results
        if self._gate.shut:
            exchange.abandon()
            self._gate.refuse()
        if exchange.broken:
            return results | self._after_death(exchange, asked, suspects)
        stuck = {n: requests[n] for n in exchange.under_way()}
        for n, timeout in self._quarantine.hung(exchange, stuck, frozen).items():
            results[indices[n]] = timeout
        if frozen:
            self._supervisor.retire(exchange.worker)
            return results
        return _failing(asked, DeviceTimeout(_NOT_REACHED)) | results

    def _after_death(
        self, exchange: Exchange, asked: dict[int, Request], suspects: list[int]
    ) -> dict[int, GpuHalError]:
        """The errors of the calls that must not be made again. It keeps `suspects` up to date."""
        indices, death = list(asked), exchange.worker.end(crashed=True)
        threads = {indices[n]: thread for n, thread in exchange.under_way().items()}
        traceless = death.thread is None and death is not STOPPED
        if traceless:
            guilty = [index for index in threads if index in suspects]
            suspects[:] = [] if guilty else list(threads)
        else:
            guilty = [index for index in threads if death.thread and threads[index] == death.thread]
        errors = {
            index: self._quarantine.crashed(asked[index], death.cause)
            for index in threads
            if index in guilty or asked[index].operation in WRITES
        }
        failure = f"the worker {death.cause}" if traceless and not guilty else None
        self._supervisor.retire(exchange.worker, failure)
        return errors

    def sampler(self, ref: Ref, names: tuple[str, ...]) -> RemoteSampler:
        self.free_dropped_samplers()
        return RemoteSampler(self, Request(ref, "sample", (names, next(self._sampler_numbers))))

    def track(self, sampler: RemoteSampler, read: Request) -> Callable[[], object]:
        """Before a first read, which prepares the sampler in the worker. Gives what drops it."""
        self._gate.check()
        if refusal := self._quarantine.refusal(read):
            raise refusal
        drop = Request(read.ref, "drop_sampler", read.arguments[1:])
        return weakref.finalize(sampler, self._dropped.append, drop)

    def free_dropped_samplers(self) -> None:
        """Free the worker's side of samplers that were closed or collected."""
        deadline = time.monotonic() + self._timeout
        with contextlib.suppress(IndexError, Closed):
            for _ in range(len(self._dropped)):
                self._gate.check()
                drop = self._dropped.popleft()
                if self._quarantine.refusal(drop):
                    self._dropped.append(drop)
                elif self._supervisor.is_ready:  # else it ended with its worker
                    self.call_each([drop], deadline)

    def trouble(self, ref: Ref) -> GpuHalError | None:
        return self._quarantine.trouble(ref)

    def close(self) -> None:
        if not self._gate.close():
            return
        worker, troubled = self._supervisor.close(), bool(self._quarantine)
        self._quarantine.close()
        if worker is not None and not self._reap:
            # It closes while this process prints its answer, and is killed when it is dropped.
            worker.ask([Request(None, "close")], time.monotonic()).abandon()
        elif worker is not None:
            try:
                if not troubled:
                    deadline = time.monotonic() + min(self._timeout, _CLOSE_SECONDS)
                    with contextlib.suppress(GpuHalError):
                        worker.ask([Request(None, "close")], deadline).abandon()
            finally:
                worker.end()


def _ask(worker: Worker, requests: Sequence[Request], deadline: float) -> tuple[Exchange, bool]:
    """Also says whether the worker is frozen: a stuck call holds the GIL, and so every device."""
    exchange = Exchange(worker, requests, deadline)
    exchange.collect(deadline - min(_PING_SECONDS, exchange.seconds / 2))
    if exchange.complete or exchange.broken:
        return exchange, False
    # Sent before the deadline, which leaves all the grace for a restart.
    answer_by = time.monotonic() + _PING_SECONDS
    try:
        ping = Exchange(worker, [Request(None, "ping")], answer_by)
    except GpuHalError:
        exchange.collect(deadline)
        return exchange, False
    try:
        exchange.collect(deadline)
        if exchange.complete or exchange.broken:
            return exchange, False
        ping.collect(answer_by)
        return exchange, not ping.complete
    finally:
        ping.abandon()


def _failing(asked: dict[int, Request], error: GpuHalError) -> dict[int, Any]:
    return {
        index: type(error)(error.message, device=ref.id if ref else None)
        for index, (ref, *_) in asked.items()
    }


class RemoteSampler:
    """Each read names its metrics, so that a restarted worker can prepare the sampler anew."""

    def __init__(self, channel: IsolatedChannel, request: Request) -> None:
        self._channel = channel
        self._request = request
        self._closed = False
        self._drop: Callable[[], object] | None = None

    def read(self) -> Sample:
        if self._closed:
            refuse_closed_sampler()
        try:
            self._drop = self._drop or self._channel.track(self, self._request)
            sample: Sample = self._channel.call(self._request)
        except Closed:
            raise
        except GpuHalError as error:
            return nothing_read(self._request.arguments[0], error)
        return sample

    def close(self) -> None:
        self._closed = True
        if self._drop is not None:
            self._drop()
            self._channel.free_dropped_samplers()

    def __enter__(self) -> RemoteSampler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
