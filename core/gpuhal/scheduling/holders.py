"""Names a process so that it is never mistaken for another, and tells when it has ended."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from attrs import frozen


@frozen(kw_only=True)
class Holder:
    """A process that keeps a lease alive. None stands for what the system does not tell."""

    pid: int
    start_ticks: int | None = None
    boot_id: str | None = None
    namespaces: str | None = None  # those in which `pid` and `start_ticks` mean this process


class _Status(NamedTuple):
    ended: bool
    parent: int
    start_ticks: int


def holder_of(pid: int) -> Holder:
    status = _status(pid)
    return Holder(
        pid=pid,
        start_ticks=status.start_ticks if status else None,
        boot_id=_boot_id(),
        namespaces=_namespaces(),
    )


def is_local(holder: Holder) -> bool:
    """Whether the holder's pid means the same here."""
    return holder.namespaces == _namespaces()


def has_ended(holder: Holder, us: Holder) -> bool:
    """True only on proof. A process that `us` cannot see may well be running."""
    if us.boot_id and holder.boot_id and us.boot_id != holder.boot_id:
        return True
    if holder.namespaces != us.namespaces or os.name != "posix":
        return False
    if status := _status(holder.pid):
        return status.ended or holder.start_ticks not in (None, status.start_ticks)
    try:
        os.kill(holder.pid, 0)  # /proc may hide other users' processes
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def ancestry(pid: int) -> Iterator[int]:
    """The process, its parent and so on. Nothing, if it cannot be seen from here."""
    seen = set()
    while pid not in seen and (status := _status(pid)):
        seen.add(pid)
        yield pid
        pid = status.parent


def _status(pid: int) -> _Status | None:
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None  # this /proc shows another pid namespace
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        # A process whose first thread has left shows as a zombie while its others work on.
        ended = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        return _Status(ended, int(fields[1]), int(fields[19]))
    except (OSError, IndexError):
        return None


def _boot_id() -> str | None:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def _namespaces() -> str | None:
    found = []
    for kind in ("pid", "time"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/ns/{kind}"))
    return " ".join(found) or None
