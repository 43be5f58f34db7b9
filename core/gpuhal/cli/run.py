"""Lease devices, run a command on them, and give them back when it ends."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
from pathlib import Path

from attrs import evolve

from gpuhal.cli import _host, _pace
from gpuhal.cli._output import message
from gpuhal.cli._request import add_request_options, request_from
from gpuhal.host.host import Host
from gpuhal.scheduling import Lease, Pool, Request, Unsatisfiable, default_ledger
from gpuhal.scheduling.job import end_as, run_job
from gpuhal.scheduling.location import is_private
from gpuhal.scheduling.visibility import allowed_by

_LABEL_LENGTH = 200
_WHY_NOT_ALLOWED = (
    " (a device is allowed if its vendor's variables in this environment show it, and its plugin"
    " can confine a job to it)"
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.usage = "%(prog)s [-n COUNT] [--memory SIZE] [--wait] [OPTION]... -- COMMAND..."
    add_request_options(parser, "what the job needs")
    add = parser.add_argument
    add("--shared", action="store_true", help="let other --shared jobs use the same devices")
    add(
        "-d",
        "--device",
        action="append",
        default=[],
        help="include this device, named as in `gpuhal list`; repeatable, or with commas",
    )
    add("--numbers", action="store_true", help="name the devices to the job by number, not UUID")
    add(
        "--measure",
        action="store_true",
        help="print the job's time, energy, peak memory and utilization on standard error",
    )
    add("--wait", action="store_true", help="queue until the devices are free")
    add(
        "--wait-timeout",
        type=_pace.seconds_or_zero,
        metavar="SECONDS",
        help="queue, for at most this long",
    )
    add("--ledger", type=Path, metavar="FILE", help="the ledger (default: see gpuhal leases)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="run as it is, with no shell")


def run(arguments: argparse.Namespace) -> int:
    """Run the job and give its exit code. Raises Unsatisfiable if it gets no devices."""
    words = arguments.command
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise ValueError("name the command to run, as in: gpuhal run -n 2 -- python train.py")
    request = request_from(arguments)
    ledger = arguments.ledger or default_ledger()
    with contextlib.ExitStack() as on_failure:
        with _host.open_from(arguments) as host:  # closed before the job starts
            label = shlex.join(command)[:_LABEL_LENGTH]
            lease = _acquire(arguments, host, request, ledger, label)
            on_failure.enter_context(lease)
            ids = [device.id for device in lease.devices]
            env = host.environment(ids, numbers=True) if arguments.numbers else lease.env
        if lease._drawbacks:
            message("; ".join(lease._drawbacks))
        simulated = _host.simulated_note(lease.devices)
        if simulated and sys.stderr.isatty():
            message(simulated)
        on_failure.pop_all()
    measuring = None
    if arguments.measure:
        from gpuhal.cli._measured_job import measured_job

        measuring = measured_job(arguments, ids, _report)
    return end_as(run_job(lease, command, env, _report, measuring))


def _report(text: str) -> None:
    """A message that nobody reads any more must not end the job's wrapper."""
    with contextlib.suppress(OSError):
        message(text)


def _why_not_allowed(host: Host) -> str:
    """A device that is not identified cannot say which variable names it, so it may be left out."""
    nameless = ", ".join(device.id for device in host.devices if not device.info.identified)
    if not nameless:
        return _WHY_NOT_ALLOWED
    return f"{_WHY_NOT_ALLOWED}; {nameless} could not be identified: gpuhal health says why"


def _acquire(
    arguments: argparse.Namespace, host: Host, request: Request, ledger: Path, label: str
) -> Lease:
    _host.explain_absences(host)
    keys = _host.device_keys(arguments)
    include = [it.info.id for it in _host.chosen_devices(host, keys)] if keys else []
    request = evolve(
        request, count=arguments.count, exclusive=not arguments.shared, include=include
    )
    pool = Pool(host, ledger, allow=allowed_by(os.environ, host))
    if not arguments.ledger and sys.stderr.isatty() and is_private(ledger):
        message("other users' jobs do not see this lease: see `gpuhal leases --help`")
    try:
        return pool.acquire(request, label=label)
    except Unsatisfiable as refusal:
        if refusal.need == "allowed":
            refusal.message += _why_not_allowed(host)
        if not (refusal.temporary and (arguments.wait or arguments.wait_timeout)):
            raise
        message(f"waiting: {refusal}")
    return pool.acquire(request, wait=True, timeout=arguments.wait_timeout, label=label)
