"""The host's side of one worker process."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuhal.host.discovery import PluginSpec
from gpuhal.host.isolation.wire import BEGUN, Wire
from gpuhal.host.lifetime import tell_of_forks
from gpuhal.host.requests import Request

_IDLE_CONNECTIONS_KEPT = 8
_CRASHED_THREAD = re.compile(rb"^Current thread (0x[0-9a-f]+)", re.MULTILINE)

# Not multiprocessing, which would import the caller's __main__ again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; from gpuhal.host.isolation.worker import main; "
    "main(*map(int, sys.argv[1:4]))"
)


class Launch(NamedTuple):
    """What each of a plugin's workers starts with, whatever the host has changed since."""

    spec: PluginSpec
    environment: Mapping[str, str]
    folder: str | None
    path: Sequence[str]
    reap: bool

    @classmethod
    def now(cls, spec: PluginSpec, reap: bool) -> Launch:
        folder = None
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        # A simulator keeps its timeline across restarts by GPUHAL_OPENED_AT.
        environment = {**os.environ, "GPUHAL_OPENED_AT": repr(time.time())}
        return cls(spec, environment, folder, [str(entry) for entry in sys.path], reap)


class _Connection(Wire):
    thread: int | None = None


class Exchange:
    """Some requests that were sent together, and the answers so far."""

    def __init__(self, worker: Worker, requests: Sequence[Request], deadline: float) -> None:
        self.worker = worker
        self.seconds = max(deadline - time.monotonic(), 0)
        self.results: dict[int, Any] = {}
        self.broken = self._sent = False
        self._count = len(requests)
        self._threads: dict[int, int] = {}
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        try:
            self._connection = worker.connect()
            message = [tuple(request) for request in requests], self.seconds
            self._connection.send(message, deadline + 0.5)
            self._sent = True
        except (EOFError, OSError):
            self.broken = True
            self.abandon()

    @property
    def complete(self) -> bool:
        return len(self.results) == self._count

    def under_way(self) -> dict[int, int | None]:
        """The requests that began and have no answer, each with its thread if that is known."""
        if self._count == 1:
            return {0: self._threads.get(0)} if self._sent and not self.results else {}
        return {n: thread for n, thread in self._threads.items() if n not in self.results}

    def collect(self, deadline: float) -> None:
        """Take in answers until all are there, the worker has gone, or the deadline."""
        with self._lock:
            if (connection := self._connection) is None:
                return
            try:
                while len(self.results) < self._count:
                    kind, index, value = connection.receive(deadline)
                    if kind != BEGUN:
                        self.results[index] = value
                    elif index is None:
                        connection.thread = value
                    else:
                        self._threads[index] = value
            except TimeoutError:
                pass
            except BaseException as error:
                self.broken = True
                self.abandon()
                if not isinstance(error, EOFError):
                    raise
            else:
                self._connection = None
                self.worker.give_back(connection)
            if self._count == 1 and connection.thread is not None:
                self._threads[0] = connection.thread

    def abandon(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


class _Process:
    """What must be released however a worker is dropped, so it holds no reference to one."""

    def __init__(self, launch: Launch, fork: bool) -> None:
        self.control, their_control = socket.socketpair()
        their_lifeline, lifeline = os.pipe()
        self.crash_report = _scratch_file()
        self.descriptors = [lifeline, self.crash_report]
        self.idle: list[_Connection] = []
        self.status: int | None = None
        self._popen: Any = None
        self._reap = launch.reap
        self._lock = threading.Lock()
        theirs = their_control.fileno(), their_lifeline, self.crash_report
        try:
            self.pid = self._fork(launch, theirs) if fork else self._spawn(launch, theirs)
        except BaseException:
            self.release()
            raise
        finally:
            their_control.close()
            os.close(their_lifeline)
        self.control.settimeout(1)

    def _spawn(self, launch: Launch, theirs: tuple[int, int, int]) -> int:
        import subprocess

        self._popen = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, theirs), *launch.path],
            pass_fds=theirs,
            env=launch.environment,
            cwd=launch.folder if launch.folder and os.path.isdir(launch.folder) else None,
            stdin=subprocess.DEVNULL,
            stdout=2,  # a driver's chatter must not mix with the caller's data
            start_new_session=True,  # Ctrl-C is for the caller
        )
        return int(self._popen.pid)

    def _fork(self, launch: Launch, theirs: tuple[int, int, int]) -> int:
        from gpuhal.host.isolation.worker import main

        sys.stdout.flush()
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            self.control.close()
            os.close(self.descriptors[0])
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)
            os.environ.update(launch.environment)
            main(*theirs)
        finally:
            os._exit(1)

    def reaped(self, timeout: float) -> bool:
        deadline, pause = time.monotonic() + timeout, 0.0002
        while self._poll() is None and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.5, 0.01))
        return self.status is not None

    def _poll(self) -> int | None:
        with self._lock:
            if self.status is None and self._popen is not None:
                self.status = self._popen.poll()
            elif self.status is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self.status = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:
                    self.status = 0
            return self.status

    def kill(self) -> None:
        if self._poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.release()
        self.reaped(0.25 if self._reap else 0)  # one in uninterruptible sleep cannot be waited for

    def release(self) -> None:
        self.control.close()
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().close()
        with contextlib.suppress(IndexError):
            while True:
                os.close(self.descriptors.pop())


def _scratch_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("gpuhal-crash")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Death(NamedTuple):
    cause: str
    thread: int | None  # the one that crashed, if a signal handler saw it


class Worker:
    def __init__(self, launch: Launch, deadline: float, *, fork: bool = False) -> None:
        self._process = _Process(launch, fork)
        self._kill = weakref.finalize(self, self._process.kill)
        self._lock = threading.Lock()
        self.death: Death | None = None
        self.born = time.monotonic()
        tell_of_forks(self)
        self.starting = Exchange(self, [Request(None, "start", tuple(launch.spec))], deadline)

    def after_fork(self) -> None:
        # The worker is the parent's, and the child's copy of the lifeline would keep it alive.
        self._kill.detach()
        self._process.release()

    def connect(self) -> _Connection:
        with contextlib.suppress(IndexError):
            return self._process.idle.pop()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            flags = getattr(socket, "MSG_NOSIGNAL", 0)
            rights = (
                socket.SOL_SOCKET,
                socket.SCM_RIGHTS,
                theirs.fileno().to_bytes(4, sys.byteorder),
            )
            with self._lock:
                self._process.control.sendmsg([b"c"], [rights], flags)
            on_failure.pop_all()
        return _Connection(ours)

    def give_back(self, connection: _Connection) -> None:
        with self._lock:
            if self.death is None and len(self._process.idle) < _IDLE_CONNECTIONS_KEPT:
                self._process.idle.append(connection)
            else:
                connection.close()

    def ask(self, requests: Sequence[Request], deadline: float) -> Exchange:
        exchange = Exchange(self, requests, deadline)
        exchange.collect(deadline)
        return exchange

    def end(self, *, crashed: bool = False) -> Death:
        """Kill it if it still runs, and say how it ended."""
        with self._lock:
            if self.death is None:
                self.death = self._post_mortem() if crashed else Death("was stopped", None)
                self._kill()
        return self.death

    def is_gone(self) -> bool:
        return self._process.reaped(0)

    def _post_mortem(self) -> Death:
        self._process.reaped(0.25)
        status = self._process.status
        found = _CRASHED_THREAD.search(os.pread(self._process.crash_report, 1 << 20, 0))
        if status is None:
            cause = "stopped answering"
        elif status < 0:
            cause = f"crashed ({signal.strsignal(-status)})"
        else:
            cause = f"exited with status {status}"
        return Death(cause, int(found[1], 16) if found else None)
