"""Runs a command on a lease, and stands in for it towards the shell."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from gpuhal.scheduling.lease import Lease

_FROM_TERMINALS = ("SIGINT", "SIGQUIT", "SIGTSTP", "SIGWINCH")
_OTHERS_PASSED_ON = ("SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCONT")


def run_job(lease: Lease, command: Sequence[str], report: Callable[[str], None]) -> int:
    """Run `command` to its end and return its exit code, or minus the signal that ended it.

    It takes over the process's signals for good, so it suits only a process with no other work.
    """
    environment = {**os.environ, **lease.env}
    watched = {signal.Signals[name] for name in (*_FROM_TERMINALS, *_OTHERS_PASSED_ON, "SIGCHLD")}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    gate, opener = os.pipe()
    if (job := os.fork()) == 0:
        os.close(opener)
        _become(command, environment, gate, mask, report)
    os.close(gate)
    main = threading.get_ident()
    for number in watched:  # for a signal that lands on a thread that a driver left behind
        signal.signal(number, lambda number, _: signal.pthread_kill(main, number))
    try:
        # The job starts only once the ledger names it, so it never runs without its lease.
        lease.attach(job)
        os.write(opener, b"!")
    finally:
        os.close(opener)
        code = _supervise(job, watched)
    return code


def _become(
    command: Sequence[str],
    environment: Mapping[str, str],
    gate: int,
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
        report(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")
    finally:
        os._exit(code)


def _supervise(job: int, watched: set[signal.Signals]) -> int:
    while True:
        pid, status = os.waitpid(job, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        received = signal.sigwaitinfo(watched)
        if _is_news_to(job, received):
            with contextlib.suppress(PermissionError):  # the job may have changed its user
                os.kill(job, received.si_signo)
        if received.si_signo == signal.SIGTSTP:
            _take_default_action(signal.SIGTSTP)  # so that the shell sees its job stop


def _is_news_to(job: int, received: signal.struct_siginfo) -> bool:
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
