"""A job's hold on its devices."""

from __future__ import annotations

import os
from collections.abc import Mapping

from attrs import evolve

from gpuhal.model.errors import Closed, NoPermission, NotSupported
from gpuhal.scheduling.holders import has_ended, holder_of
from gpuhal.scheduling.ledger import FileLedger, MemoryLedger
from gpuhal.scheduling.location import LedgerError, current_uid
from gpuhal.scheduling.placement import Placement
from gpuhal.scheduling.records import LeaseRecord


class Lease:
    """Made by `Pool.acquire`. It lasts until it is released or all of its holders have ended."""

    def __init__(
        self,
        *,
        _ledger: FileLedger | MemoryLedger,
        _id: str,
        _devices: Placement,
        _env: Mapping[str, str] | NotSupported,
    ) -> None:
        self._ledger = _ledger
        self._env = _env
        self._owner = os.getpid()
        self._released = False
        self.id = _id
        self.devices = _devices

    @property
    def env(self) -> dict[str, str]:
        """The variables that confine a job to the devices. `NotSupported` if none can."""
        if isinstance(self._env, NotSupported):
            raise self._env
        return dict(self._env)

    def attach(self, pid: int) -> None:
        """Make that process a holder too, so that the lease outlasts a crash of this one.

        A process that has already ended, as a short job may have, changes nothing.
        """
        if type(pid) is not int or not 0 < pid < 2**31:
            raise ValueError(f"{pid!r} is not a pid")
        holder, us = holder_of(pid), holder_of(os.getpid())
        with self._ledger.transaction() as book:
            if (record := book.leases.get(self.id)) is None:
                raise Closed("this lease has been released")
            if holder not in record.holders and not has_ended(holder, us):
                book.leases[self.id] = evolve(record, holders=(*record.holders, holder))

    def release(self) -> None:
        """Give the devices back. It does nothing a second time, or in a forked child."""
        if not self._released and os.getpid() == self._owner:
            with self._ledger.transaction() as book:
                book.leases.pop(self.id, None)
            self._released = True

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease {self.id} {[device.id for device in self.devices]}>"


def read_leases(ledger: str | os.PathLike[str]) -> tuple[LeaseRecord, ...]:
    """The live leases in a ledger, oldest first. It needs no driver and no right to write."""
    with FileLedger(ledger).transaction(write=False) as book:
        return tuple(book.leases.values())


def revoke_lease(ledger: str | os.PathLike[str], lease_id: str) -> None:
    """Strike out one of this user's leases, or anybody's as root. Its job is left running."""
    with FileLedger(ledger).transaction() as book:
        if (record := book.leases.pop(lease_id, None)) is None:
            raise LedgerError(f"the ledger {os.fspath(ledger)} has no lease {lease_id!r}")
        if current_uid() not in (0, record.uid):
            raise NoPermission(f"lease {lease_id} is another user's")
