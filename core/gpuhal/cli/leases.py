"""Show who has which device.

The default ledger is $GPUHAL_LEDGER; else /var/lib/gpuhal/leases.db, if that folder exists; else a
file that is yours alone. For a group of users to share the machine, make the folder:
sudo install -d -o root -g GROUP -m 2775 /var/lib/gpuhal
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from gpuhal.cli._output import message, print_json, table
from gpuhal.scheduling import LeaseRecord, default_ledger, read_leases, revoke_lease
from gpuhal.scheduling.holders import is_local
from gpuhal.scheduling.sizes import size_text

_COMMAND_WIDTH = 22


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--ledger", type=Path, metavar="FILE", help="the ledger to read")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--revoke", metavar="LEASE", help="first strike out this lease; its job is left running"
    )


def run(arguments: argparse.Namespace) -> int:
    ledger = arguments.ledger or default_ledger()
    if arguments.revoke is not None:
        revoke_lease(ledger, arguments.revoke)
    unused = not os.path.lexists(ledger) and ledger.parent.is_dir()
    leases = () if unused else read_leases(ledger)
    if arguments.json:
        print_json({"ledger": str(ledger), "leases": leases})
    elif leases:
        headers = "LEASE", "USER", "PID", "DEVICES", "MEMORY", "MODE", "COMMAND"
        print(table(headers, map(_row, leases)))
    else:
        message(f"no leases in {ledger}{', which does not exist yet' * unused}")
    return 0


def _row(lease: LeaseRecord) -> tuple[object, ...]:
    job, label = lease.holders[-1], lease.label
    memory = max((each.memory_bytes for each in lease.devices), default=0)
    devices = ",".join(
        each.id[:12] if each.parent_id or each.index is None else str(each.index)
        for each in lease.devices
    )
    return (
        lease.id,
        _user(lease.uid),
        job.pid if is_local(job) else f"({job.pid})",
        devices + " (simulated)" * any(each.simulated for each in lease.devices),
        size_text(memory) if memory else None,
        "exclusive" if lease.exclusive else "shared",
        label if len(label or "") <= _COMMAND_WIDTH else f"{label:.{_COMMAND_WIDTH - 3}}...",
    )


def _user(uid: int | None) -> str | int | None:
    try:
        import pwd

        return None if uid is None else pwd.getpwuid(uid).pw_name
    except (ImportError, KeyError, OverflowError):
        return uid
