"""The worker's side: one thread for each connection, and so for each call under way."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import fcntl
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from gpuhal.host.discovery import PluginSpec
from gpuhal.host.isolation.wire import ANSWERED, BEGUN, Wire
from gpuhal.host.requests import Request, among_those_that_answered
from gpuhal.host.session import Session
from gpuhal.model import errors

_SLOW_SECONDS = 0.02  # after this long without an answer, more threads take up a batch


def main(control_fd: int, lifeline_fd: int, crash_fd: int) -> NoReturn:
    try:
        _die_with_parent(lifeline_fd)
        faulthandler.enable(crash_fd, all_threads=True)
        for descriptor in (control_fd, lifeline_fd, crash_fd):
            os.set_inheritable(descriptor, False)
        control, server = socket.socket(fileno=control_fd), _Server()
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            wire = Wire(socket.socket(fileno=descriptors[0]))
            threading.Thread(target=server.serve, args=(wire,), daemon=True).start()
    finally:
        os._exit(0)  # without waiting for a thread that is stuck in a driver


def _die_with_parent(lifeline_fd: int) -> None:
    # The kernel sends SIGKILL when the parent's end of the pipe closes, however the parent ends
    # and whatever holds the GIL. PR_SET_PDEATHSIG would fire when the starting thread ends.
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            os.read(lifeline_fd, 1)
            os._exit(0)  # it had closed already


def _portable(result: Any) -> Any:
    """A plugin's own error type as the nearest of ours, which the host can unpickle."""
    if not isinstance(result, errors.GpuHalError) or type(result).__module__ == errors.__name__:
        return result
    ours = next(kind for kind in type(result).__mro__ if kind.__module__ == errors.__name__)
    return ours(result.message, device=result.device, call=result.call, code=result.code)


class _Server:
    _session: Session

    def serve(self, wire: Wire) -> None:
        with contextlib.closing(wire), contextlib.suppress(EOFError):
            wire.send((BEGUN, None, threading.get_ident()))
            while True:
                requests, seconds = wire.receive()
                if len(requests) == 1:
                    _answer(wire, 0, self.perform(Request(*requests[0])))
                else:
                    _Batch(self, wire, [Request(*each) for each in requests]).run(seconds)

    def perform(self, request: Request) -> Any:
        try:
            if request.operation == "start":
                self._session = Session(PluginSpec(*request.arguments))
                return self._session.start()
            if request.operation == "ping":
                return None
            if request.operation == "close":
                self._session.close()
                sys.stdout.flush()
                return None
            return _portable(self._session.attempt(request))
        except BaseException as error:
            return errors.as_gpuhal_error(error)


def _answer(wire: Wire, index: int, result: Any) -> None:
    try:
        wire.send((ANSWERED, index, result))
    except EOFError:
        raise
    except Exception as error:
        wire.send((ANSWERED, index, errors.DriverError(f"the result is not plain data: {error}")))


class _Batch:
    """Answers requests one by one, which is fastest, and adds threads when one is slow."""

    def __init__(self, server: _Server, wire: Wire, requests: Sequence[Request]) -> None:
        self._server = server
        self._wire = wire
        self._requests = requests
        self._results: dict[int, Any] = {}
        self._changed = threading.Condition()
        self._count = len(requests) - (requests[-1].operation == "links")
        self._waiting = collections.deque(range(self._count))

    def run(self, seconds: float) -> None:
        give_up_at, threads = time.monotonic() + seconds / 2, 1
        self._deadline = time.monotonic() + seconds
        with self._changed:
            while self._waiting:
                for _ in range(min(threads, len(self._waiting))):
                    threading.Thread(target=self._work, daemon=True).start()
                threads *= 2
                while self._waiting and self._changed.wait(_SLOW_SECONDS):
                    pass
            self._changed.wait_for(
                lambda: len(self._results) == self._count, give_up_at - time.monotonic()
            )
            results = dict(self._results)
        if self._count < len(self._requests):
            links = among_those_that_answered(self._requests[-1], self._requests, results)
            self._perform(self._count, links)

    def _work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                index = self._waiting.popleft()
                self._perform(index, self._requests[index])

    def _perform(self, index: int, request: Request) -> None:
        if time.monotonic() > self._deadline:
            return  # nobody waits for it, and it would only slow the next batch
        with self._changed, contextlib.suppress(EOFError):
            self._wire.send((BEGUN, index, threading.get_ident()))
        result = self._server.perform(request)
        with self._changed, contextlib.suppress(EOFError):
            self._results[index] = result
            self._changed.notify()
            _answer(self._wire, index, result)
