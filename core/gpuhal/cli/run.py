"""Lease devices, run a command on them, and give them back when it ends."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path

from gpuhal.cli._host import open_from
from gpuhal.cli._output import message
from gpuhal.scheduling import Lease, LedgerError, Pool, Request, Unsatisfiable, default_ledger
from gpuhal.scheduling.job import end_as, run_job
from gpuhal.scheduling.location import is_private
from gpuhal.scheduling.request import parse_size
from gpuhal.scheduling.visibility import allowed_by

_LABEL_LENGTH = 200
_WHY_NOT_ALLOWED = (
    " (a device is allowed if variables such as CUDA_VISIBLE_DEVICES show it, and its plugin can"
    " confine a job to it)"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n COUNT] [--memory SIZE] [--wait] [OPTION]... -- COMMAND..."
    add = parser.add_argument
    add("-n", "--count", type=int, help="how many devices (default: 1)")
    add("--memory", default="0", metavar="SIZE", help="free memory on each, such as 20GiB")
    add("--shared", action="store_true", help="let other --shared jobs use the same devices")
    add("--vendor", help="only this vendor's devices")
    add("--model", help="only devices with these words in their name")
    add("--profile", help="only a partition of this profile, such as 1g.10gb")
    add("--numa-node", type=int, metavar="N", help="only devices on this NUMA node")
    add(
        "-d",
        "--device",
        action="append",
        default=[],
        help="include this device: its position, id or PCI address; repeatable",
    )
    add("--wait", action="store_true", help="queue until the devices are free")
    add("--wait-timeout", type=float, metavar="SECONDS", help="queue, for at most this long")
    add("--ledger", type=Path, metavar="FILE", help="the ledger (default: see gpuhal leases)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="run as it is, with no shell")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.command
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise ValueError("name the command to run, as in: gpuhal run -n 2 -- python train.py")
    lease = _acquire(arguments, shlex.join(command)[:_LABEL_LENGTH])
    try:
        code = run_job(lease, command, message)
    finally:
        try:
            lease.release()
        except LedgerError as error:  # the job's exit code matters more
            message(str(error))
    return end_as(code)


def _acquire(arguments: argparse.Namespace, label: str) -> Lease:
    request = Request(
        arguments.count,
        memory_bytes=parse_size(arguments.memory),
        exclusive=not arguments.shared,
        vendor=arguments.vendor,
        model=arguments.model,
        partition_profile=arguments.profile,
        numa_node=arguments.numa_node,
        include=[int(key) if key.isdecimal() else key for key in arguments.device],
    )
    if arguments.wait_timeout is not None and not arguments.wait_timeout >= 0:
        raise ValueError(f"--wait-timeout is 0 seconds or more, not {arguments.wait_timeout}")
    ledger = arguments.ledger or default_ledger()
    with open_from(arguments) as host:  # closed before the job starts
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
