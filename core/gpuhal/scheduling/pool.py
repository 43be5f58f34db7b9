"""Hands out devices, all or nothing, and in turn to those who wait."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from itertools import takewhile

from attrs import evolve

from gpuhal.host.host import Host
from gpuhal.host.parts import check_seconds
from gpuhal.model.errors import GpuHalError, NotSupported
from gpuhal.model.lookup import DeviceKey
from gpuhal.model.snapshot import Snapshot
from gpuhal.scheduling.accounting import booking_of, taken
from gpuhal.scheduling.candidates import (
    MEMORY_METRICS,
    Candidate,
    candidates_of,
    check_snapshot,
    find,
)
from gpuhal.scheduling.holders import holder_of
from gpuhal.scheduling.lease import Lease
from gpuhal.scheduling.ledger import Book, FileLedger, MemoryLedger
from gpuhal.scheduling.location import LedgerError, current_uid
from gpuhal.scheduling.placement import Placement, choose
from gpuhal.scheduling.records import LeaseRecord, Waiter, claim_on
from gpuhal.scheduling.request import Request, Unsatisfiable, as_keys
from gpuhal.scheduling.shortlist import Demand, shortlist

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
# A waiter that is stopped, or dead where we cannot see it, must not hold up the queue for good.
_RENEW_SECONDS, _LAPSE_SECONDS = 5, 30


class Pool:
    """The devices of a host, read anew for each request, or of a snapshot. Thread-safe.

    Processes that name the same `ledger` file share the machine. `allow` limits this pool to some
    devices, each with its partitions.
    """

    def __init__(
        self,
        host: Host | Snapshot,
        ledger: str | os.PathLike[str] | None = None,
        *,
        allow: Iterable[DeviceKey] | None = None,
    ) -> None:
        if not isinstance(host, Host):
            check_snapshot(host)
        self._host = host
        self._allow: set[str] | None = None
        if allow is not None:
            snapshot = self._snapshot()
            self._allow = {find(snapshot, key).id for key in as_keys(allow)}
        self._ledger = MemoryLedger() if ledger is None else FileLedger(ledger)
        if isinstance(self._ledger, FileLedger):
            self._ledger.create()
            self.leases()  # a bad ledger is reported now

    def leases(self) -> tuple[LeaseRecord, ...]:
        """Every live lease in the ledger, oldest first."""
        with self._ledger.transaction(write=False) as book:
            return tuple(book.leases.values())

    def acquire(
        self,
        request: Request,
        *,
        wait: bool = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Lease:
        """Lease the best free devices, or raise `Unsatisfiable`.

        With `wait`, which `timeout` (in seconds) implies, it queues while the obstacle is one that
        can pass. `label` is shown beside the lease.
        """
        if not isinstance(wait, bool) or not isinstance(label, str | None):
            raise ValueError("wait is True or False (a limit is a timeout), and label is text")
        if timeout is not None:
            check_seconds("timeout", timeout)
        patience = timeout if timeout is not None else math.inf if wait else 0
        key = os.urandom(6).hex()
        try:
            devices = self._in_turn(key, request, patience, label)
            return Lease(_ledger=self._ledger, _id=key, _devices=devices, _env=self._env(devices))
        except LedgerError:
            raise  # nothing was granted, and a place in the queue lapses
        except BaseException as error:
            if patience or not isinstance(error, Unsatisfiable):
                self._withdraw(key)
            raise

    def _in_turn(self, key: str, request: Request, patience: float, label: str | None) -> Placement:
        deadline, pause, last_rank = time.monotonic() + patience, 0.0, 0
        while True:
            snapshot = self._snapshot()  # before the lock: a driver may hang
            demand = Demand(snapshot, request)
            with self._ledger.transaction() as book:
                candidates = self._candidates(snapshot, book, key)
                try:
                    devices = choose(snapshot, demand, candidates)
                except Unsatisfiable as refusal:
                    if not refusal.temporary or not patience:
                        raise
                    if time.monotonic() >= deadline:
                        refusal.message += f" (after waiting {patience:g} s)"
                        raise
                    _queue(book, key, demand, candidates)
                    rank = list(book.waiters).index(key) + 1
                else:
                    book.waiters.pop(key, None)
                    book.leases[key] = LeaseRecord(
                        id=key,
                        devices=tuple(map(booking_of, devices, devices.memory_bytes)),
                        exclusive=bool(request.exclusive),
                        holders=(holder_of(os.getpid()),),
                        acquired_at=datetime.now(timezone.utc).replace(microsecond=0),
                        uid=current_uid(),
                        label=label,
                    )
                    return devices
            # Look often near the head of a queue that moves, and seldom in one that stands.
            pause = 1.5 * pause if rank == last_rank else rank * _FIRST_PAUSE_SECONDS
            pause, last_rank = min(pause, _LONGEST_PAUSE_SECONDS), rank
            time.sleep(max(0, min(pause, deadline - time.monotonic())))

    def _snapshot(self) -> Snapshot:
        host = self._host
        return host if isinstance(host, Snapshot) else host.snapshot(MEMORY_METRICS)

    def _candidates(self, snapshot: Snapshot, book: Book, key: str) -> list[Candidate]:
        busy, owed = taken(snapshot, book.leases.values())
        awaited = {
            claim
            for waiter in takewhile(lambda each: each.id != key, book.waiters.values())
            if _age(waiter) < _LAPSE_SECONDS
            for claim in waiter.claims
        }
        return candidates_of(
            snapshot, busy=busy, promised=owed, allowed=self._allow, awaited=awaited
        )

    def _env(self, devices: Placement) -> Mapping[str, str] | NotSupported:
        if isinstance(self._host, Snapshot):
            return NotSupported("a pool over a snapshot has no plugin to confine a job with")
        try:
            return self._host.environment(device.id for device in devices)
        except NotSupported as error:
            return error

    def _withdraw(self, key: str) -> None:
        # The error that brought us here is the one to report.
        with contextlib.suppress(GpuHalError), self._ledger.transaction() as book:
            book.waiters.pop(key, None)
            book.leases.pop(key, None)


def _age(waiter: Waiter) -> float:
    return abs(time.time() - waiter.renewed_at)


def _queue(book: Book, key: str, demand: Demand, candidates: list[Candidate]) -> None:
    """Lay claim to the devices that would suit once their leases end.

    A request that waits for something else, such as a repair, keeps its place but claims nothing.
    """
    unleased = [
        each.emptied() if each.busy or each.shared else evolve(each, awaited=False)
        for each in candidates
    ]
    claimed: tuple[str, ...] = ()
    with contextlib.suppress(Unsatisfiable):
        claimed = tuple(
            claim_on(each.device) for family in shortlist(demand, unleased) for each in family
        )
    before = book.waiters.get(key)
    if before is None or before.claims != claimed or _age(before) > _RENEW_SECONDS:
        holders = (holder_of(os.getpid()),)
        book.waiters[key] = Waiter(id=key, claims=claimed, holders=holders, renewed_at=time.time())
