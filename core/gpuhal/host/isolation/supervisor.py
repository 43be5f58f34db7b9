"""Keeps one worker running for a plugin, and never lets dead or stuck ones pile up."""

from __future__ import annotations

import threading
import time

from gpuhal.host.isolation.exchange import Worker
from gpuhal.host.isolation.process import Launch
from gpuhal.host.loading import Started
from gpuhal.model.errors import Closed, DeviceTimeout, DriverError, GpuHalError

_STEADY_SECONDS = 10  # a worker that lived this long clears the back-off
_START_PATIENCE_SECONDS = 5  # beyond the timeout, before a worker that is still starting is killed
_LONGEST_BACK_OFF_SECONDS = 8
_MOST_UNKILLABLE = 2


class Supervisor:
    def __init__(self, launch: Launch, timeout: float, *, fork: bool) -> None:
        self.restarts = 0
        self._launch = launch
        self._timeout = timeout
        self._lock = threading.Lock()  # never held while waiting, so it overruns no deadline
        self._closed = False
        self._worker: Worker | None = Worker(launch, time.monotonic() + timeout, fork=fork)
        self._ready: Worker | None = None
        self._spare: Worker | None = None
        self._ended: list[Worker] = []
        self._failures = 0
        self._not_before = 0.0
        self._last_failure = ""

    @property
    def is_ready(self) -> bool:
        return self._ready is not None

    def first_start(self, deadline: float) -> Started:
        worker = self._worker
        assert worker is not None
        started = self.await_start(worker, deadline)
        self._ready = worker
        return started

    def await_start(self, worker: Worker, deadline: float) -> Started:
        worker.starting.collect(deadline)
        if worker.starting.broken:
            raise DriverError(f"the worker {worker.end(crashed=True).cause} while it started")
        if not worker.starting.complete:
            raise DeviceTimeout(f"the driver did not start within {self._timeout:g} s")
        started: Started | GpuHalError = worker.starting.results[0]
        if isinstance(started, GpuHalError):
            raise DriverError(started.detail)
        return started

    def worker(self, deadline: float) -> Worker:
        """The running worker, after a restart if the last one has ended."""
        if (worker := self._ready) is not None:
            return worker
        worker = self._starting_worker(deadline)
        try:
            # A start that outlasts one call goes on, and later calls do not wait for it again.
            started = self.await_start(worker, min(deadline, worker.born + self._timeout))
            if started.status and not started.running:
                raise DriverError(f"the plugin did not start again: {started.status.detail}")
        except GpuHalError as error:
            self._check_open()
            overdue = time.monotonic() > worker.born + self._timeout + _START_PATIENCE_SECONDS
            if overdue or not isinstance(error, DeviceTimeout):
                self.retire(worker, error.detail)
                worker.starting.abandon()
            raise
        with self._lock:
            self._check_open()
            if self._worker is worker:
                self._ready = worker
        return worker

    def retire(self, worker: Worker, failure: str | None = None) -> None:
        """End a worker. The next call starts another, after a back-off if there was a `failure`.

        There is none where a call was to blame, since that call is set aside.
        """
        worker.end()
        with self._lock:
            if failure is None:
                self._failures, self._not_before = 0, 0.0
            if self._worker is not worker:
                return
            self._worker = self._ready = None
            self._ended.append(worker)
            self.restarts += 1
            if failure is not None:
                now = time.monotonic()
                steady = worker.starting.complete and now - worker.born > _STEADY_SECONDS
                self._failures = 1 if steady else self._failures + 1
                back_off = 0.05 * (2 ** min(self._failures - 1, 10) - 1)
                self._not_before = now + min(back_off, _LONGEST_BACK_OFF_SECONDS)
                self._last_failure = failure

    def spare(self) -> Worker:
        """A second worker, in which to try a call that was set aside. The caller ends it."""
        with self._lock:
            self._check_room(1)
            self._spare = Worker(self._launch, time.monotonic() + self._timeout)
            self._ended.append(self._spare)
            return self._spare

    def close(self) -> Worker | None:
        """Start no more workers, and give the one that is ready, for the caller to end."""
        with self._lock:
            self._closed = True
            ready, self._ready = self._ready, None
        for worker in (self._worker, self._spare):
            if worker is not None and worker is not ready:
                worker.end()
                worker.starting.abandon()
        return ready

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("this host is closed")

    def _check_room(self, most: int) -> None:
        self._check_open()
        self._ended = [worker for worker in self._ended if not worker.is_gone()]
        if sum(worker.death is not None for worker in self._ended) >= most:
            raise DeviceTimeout("earlier workers are stuck in the driver and cannot be killed")

    def _starting_worker(self, deadline: float) -> Worker:
        wait = self._not_before - time.monotonic()
        if wait > 0:
            if wait > min(0.5, deadline - time.monotonic()):
                raise DriverError(f"{self._last_failure}; it restarts in {wait:.1f} s")
            time.sleep(wait)
        with self._lock:
            if self._worker is None:
                self._check_room(_MOST_UNKILLABLE)
                try:
                    self._worker = Worker(self._launch, deadline)
                except OSError as error:
                    raise DriverError(f"cannot start a worker: {error}") from None
            return self._worker
