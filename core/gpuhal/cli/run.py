"""Lease devices, run a command on them, and give them back when it ends."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path

from attrs import evolve

from gpuhal.cli import _host, _pace
from gpuhal.cli._output import message
from gpuhal.cli._request import add_request_options, request_from
from gpuhal.scheduling import Lease, LedgerError, Pool, Unsatisfiable, default_ledger
from gpuhal.scheduling.job import end_as, run_job
from gpuhal.scheduling.location import is_private
from gpuhal.scheduling.visibility import allowed_by

_LABEL_LENGTH = 200
_WHY_NOT_ALLOWED = (
    " (a device is allowed if variables such as CUDA_VISIBLE_DEVICES show it, and its plugin can"
    " confine a job to it)"
)


def configure(parser: argparse.ArgumentParser) -> None:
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
    words = arguments.command
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise ValueError("name the command to run, as in: gpuhal run -n 2 -- python train.py")
    lease = _acquire(arguments, shlex.join(command)[:_LABEL_LENGTH])
    if sys.stderr.isatty() and (simulated := _host.simulated_note(lease.devices)):
        message(simulated)
    try:
        code = run_job(lease, command, message)
    finally:
        try:
            lease.release()
        except LedgerError as error:  # the job's exit code matters more
            message(str(error))
    return end_as(code)


def _acquire(arguments: argparse.Namespace, label: str) -> Lease:
    request = request_from(arguments)
    ledger = arguments.ledger or default_ledger()
    with _host.open_from(arguments) as host:  # closed before the job starts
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
                refusal.message += _WHY_NOT_ALLOWED
            if not (refusal.temporary and (arguments.wait or arguments.wait_timeout)):
                raise
            message(f"waiting: {refusal}")
        return pool.acquire(request, wait=True, timeout=arguments.wait_timeout, label=label)
