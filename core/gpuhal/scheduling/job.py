"""Runs a command on a lease, and stands in for it towards the shell."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NoReturn

from gpuhal.scheduling.lease import Lease
from gpuhal.scheduling.location import LedgerError
from gpuhal.scheduling.reaper import Reaper

_FROM_TERMINALS = ("SIGINT", "SIGQUIT", "SIGTSTP", "SIGWINCH")
_OTHERS_PASSED_ON = ("SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCONT")
_CHECK_SECONDS = 1


class _NeverStarted(Exception):
    """Tells `around_job` that there was no job."""


def run_job(
    lease: Lease,
    command: Sequence[str],
    env: Mapping[str, str],
    report: Callable[[str], None],
    around_job: contextlib.AbstractContextManager[object] | None = None,
) -> int:
    """Run `command` to its end and return its exit code, or minus the signal that ended it.

    `env` is added to its environment. The lease is released, unless the command has left processes,
    which then keep it. `report` is given what a person should know. `around_job` is entered
    after the last fork and before the command starts, so it may run threads. It is left by an
    exception if the command could not be started.
    It takes over the process's signals for good, so it suits only a process with no other work.
    """
    watched = {signal.Signals[name] for name in (*_FROM_TERMINALS, *_OTHERS_PASSED_ON, "SIGCHLD")}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    gate, opener = os.pipe()
    # A job may itself exit with 126 or 127, so the code does not show that `exec` failed.
    failure_reader, failure_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    environment = {**os.environ, **env}
    become_job = partial(_exec_when_told, command, environment, gate, failure_writer, mask, report)
    reaper = Reaper(lease, become_job, close=opener)
    os.close(gate)
    os.close(failure_writer)
    main = threading.get_ident()
    for number in watched:  # for a signal that lands on a thread that a driver left behind
        signal.signal(number, lambda number, _: signal.pthread_kill(main, number))
    with contextlib.suppress(_NeverStarted), contextlib.ExitStack() as while_it_runs:
        failures = while_it_runs.enter_context(open(failure_reader, "rb", buffering=0))
        try:
            # The job starts only once the ledger names it, so it never runs without its lease.
            lease._hand_over([reaper.pid, reaper.job])
            while_it_runs.enter_context(around_job or contextlib.nullcontext())
            os.write(opener, b"!")
        finally:
            os.close(opener)
            code = _supervise(reaper, watched, lease, report)
        if failures.read(1):
            raise _NeverStarted
    if reaper.has_left_processes():
        report(f"the command has left processes running, which keep lease {lease.id}")
        return code
    try:
        lease.release()
    except LedgerError as error:  # the job's exit code matters more
        report(str(error))
    return code


def _exec_when_told(
    command: Sequence[str],
    environment: Mapping[str, str],
    gate: int,
    failure_writer: int,
    mask: Iterable[int],
    report: Callable[[str], None],
) -> NoReturn:
    code = 126
    try:
        if os.read(gate, 1):
            # Undo what Python did at start-up. What the caller ignores, as with nohup, stays so.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        code = 127 if isinstance(error, FileNotFoundError | ValueError) else 126
        report(f"cannot run {command[0]!r}: {_why_not_started(command[0], error)}")
        os.write(failure_writer, b"!")
    finally:
        os._exit(code)


def _why_not_started(program: str, error: Exception) -> str:
    """The kernel gives the same error for an absent program as for its absent interpreter."""
    if isinstance(error, FileNotFoundError) and shutil.which(program):
        return "the interpreter that it names was not found"
    return str(getattr(error, "strerror", error))


def _supervise(
    reaper: Reaper, watched: set[signal.Signals], lease: Lease, report: Callable[[str], None]
) -> int:
    """Pass signals on until the job ends, and give its exit code."""
    received, has_warned = None, False
    while True:
        code = reaper.exit_code()
        if code is not None:
            return code
        if received is not None:
            _pass_on(reaper.job, received)
        elif not has_warned and lease._has_lost_its_ledger():
            has_warned = True
            report(f"the ledger of lease {lease.id} was deleted or moved while the job runs")
        received = signal.sigtimedwait(watched, _CHECK_SECONDS)


def _pass_on(job: int, received: signal.struct_siginfo) -> None:
    # The job may have just ended, or have changed its user.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if _should_forward_signal(job, received):
            os.kill(job, received.si_signo)
    if received.si_signo == signal.SIGTSTP:
        _take_default_action(signal.SIGTSTP)  # so that the shell sees its job stop


def _should_forward_signal(job: int, received: signal.struct_siginfo) -> bool:
    """The job shares our process group, so it has had its own Ctrl-C: a second would force it."""
    name, from_kernel = signal.Signals(received.si_signo).name, received.si_code > 0
    if name == "SIGCHLD" or (not from_kernel and received.si_pid == job):
        return False
    # A terminal that hangs up tells only its session's leader.
    to_group = name in _FROM_TERMINALS or (name == "SIGHUP" and os.getsid(0) != os.getpid())
    return not (from_kernel and to_group and os.getpgid(job) == os.getpgrp())


def _take_default_action(number: int) -> None:
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    signal.signal(number, handler)


def end_as(code: int) -> int:
    """Die of the signal that ended the job, since a shell stops its script only on seeing that."""
    if code >= 0:
        return code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would replace the job's own
    if -code == signal.SIGKILL:
        signal.raise_signal(signal.SIGKILL)
    with contextlib.suppress(OSError, ValueError):
        _take_default_action(-code)
    return 128 - code  # the first process of a container is spared its own signals
