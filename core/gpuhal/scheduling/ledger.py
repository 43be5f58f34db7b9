"""The SQLite file in which a machine's processes keep their leases."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from gpuhal.model import codec
from gpuhal.model.errors import Closed
from gpuhal.scheduling.holders import has_ended, holder_of
from gpuhal.scheduling.location import LedgerError, check_file, publish
from gpuhal.scheduling.records import LeaseRecord, Waiter

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"GPUL", "big")
_KINDS: dict[str, type] = {"leases": LeaseRecord, "waiters": Waiter}
_SCHEMA = [
    f"CREATE TABLE {name} (position INTEGER PRIMARY KEY, record TEXT, checksum INTEGER)"
    for name in _KINDS
]
_PATIENCE_SECONDS = 30

R = TypeVar("R", LeaseRecord, Waiter)

# A child forked during a transaction would inherit SQLite's belief that the file is locked.
_in_transaction = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_in_transaction.acquire,
        after_in_parent=_in_transaction.release,
        after_in_child=_in_transaction.release,
    )


class Book(NamedTuple):
    """The records whose holders live, by id and oldest first.

    What a transaction does to the two dicts is kept, all or nothing.
    """

    leases: dict[str, LeaseRecord]
    waiters: dict[str, Waiter]


def _living(records: Iterable[R]) -> dict[str, R]:
    us = holder_of(os.getpid())
    return {it.id: it for it in records if not all(has_ended(each, us) for each in it.holders)}


@lru_cache(maxsize=1024)  # a waiter reads the same rows again and again, under the lock
def _parse(table: str, text: str) -> Any:
    return codec.decode(_KINDS[table], json.loads(text), table)


class _Table(Generic[R]):
    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._connection, self._name = connection, name
        self._stored: dict[str, tuple[int, R]] = {}
        for position, text, checksum in connection.execute(f"SELECT * FROM {name} ORDER BY 1"):
            try:
                if not isinstance(text, str) or zlib.crc32(text.encode()) != checksum:
                    raise ValueError(f"row {position} of {name} does not match its checksum")
                record = _parse(name, text)
            except (ValueError, RecursionError) as error:
                raise sqlite3.DatabaseError(str(error)) from None
            self._stored[record.id] = position, record
        self.records: dict[str, R] = _living(record for _, record in self._stored.values())

    def save(self) -> None:
        for key, record in self.records.items():
            position, stored = self._stored.get(key, (None, None))
            if record != stored:
                text = json.dumps(codec.encode(record))
                row = position, text, zlib.crc32(text.encode())
                self._connection.execute(f"REPLACE INTO {self._name} VALUES (?, ?, ?)", row)
        gone = [(row[0],) for key, row in self._stored.items() if key not in self.records]
        self._connection.executemany(f"DELETE FROM {self._name} WHERE position = ?", gone)


class MemoryLedger:
    """The ledger of a pool that only one process uses."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._book = Book({}, {})

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Book]:
        if os.getpid() != self._pid:
            raise Closed("this pool was made before a fork; processes share a ledger file instead")
        with _in_transaction:
            book = Book(_living(self._book.leases.values()), _living(self._book.waiters.values()))
            yield book
            self._book = book


class FileLedger:
    """The file is open only during a transaction."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def create(self) -> None:
        """Make the file unless something is there. So an empty file is never a new ledger."""
        if os.path.lexists(self.path):
            return
        with self._explained(), tempfile.TemporaryDirectory() as private:
            draft = Path(private, "ledger")
            with contextlib.closing(sqlite3.connect(draft)) as connection:
                stamps = f"PRAGMA application_id={_APPLICATION_ID}; PRAGMA user_version={FORMAT}"
                connection.executescript(";".join(["PRAGMA synchronous=OFF", stamps, *_SCHEMA]))
            publish(self.path, draft.read_bytes())

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Book]:
        with self._explained(), self._locked(self.path, write) as connection:
            self._check(connection)
            leases = _Table[LeaseRecord](connection, "leases")
            waiters = _Table[Waiter](connection, "waiters")
            yield Book(leases.records, waiters.records)
            if write:
                leases.save()
                waiters.save()
                connection.execute("COMMIT")

    @contextlib.contextmanager
    def _locked(self, path: Path, write: bool) -> Iterator[sqlite3.Connection]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            check_file(path)
            with _in_transaction:
                if not path.stat().st_size:
                    raise sqlite3.DatabaseError("it is empty")
                connection = sqlite3.connect(
                    f"{path.as_uri()}?mode=rw", uri=True, timeout=0.1, isolation_level=None
                )
                with contextlib.closing(connection):
                    if _begin(connection, write):
                        yield connection
                        return
            if time.monotonic() > deadline:
                raise LedgerError(
                    f"another process has kept the ledger {path} locked for {_PATIENCE_SECONDS} s"
                )
            time.sleep(0.001)

    def _check(self, connection: sqlite3.Connection) -> None:
        def ask(query: str) -> list[object]:
            return [row[0] for row in connection.execute(query)]

        if ask("PRAGMA application_id") != [_APPLICATION_ID]:
            raise LedgerError(f"{self.path} is a database, but not a gpuhal ledger")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise LedgerError(
                f"the ledger {self.path} has format {version}, and this gpuhal reads up to "
                f"format {FORMAT}: upgrade gpuhal"
            )
        if version < 1 or ask("SELECT sql FROM sqlite_master ORDER BY name") != _SCHEMA:
            raise sqlite3.DatabaseError("its tables are not a ledger's")
        if (faults := ask("PRAGMA quick_check(1)")) != ["ok"]:
            raise sqlite3.DatabaseError(" ".join(str(faults[0]).split()))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            cause = getattr(error, "strerror", None) or error
            if self.path.parent.is_dir() and not os.access(self.path.parent, os.W_OK):
                cause = f"{cause}; you need to be in the group that can write its folder"
            raise LedgerError(f"cannot use the ledger {self.path}: {cause}") from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise LedgerError(
                f"the ledger {self.path} is damaged or not a ledger ({error}). It was left as it "
                "is; once no job relies on it, move it away to start a new one"
            ) from None


def _begin(connection: sqlite3.Connection, write: bool) -> bool:
    """Take the file's lock, or return False if another process has it."""
    try:
        connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        connection.execute("PRAGMA schema_version").fetchall()
    except sqlite3.OperationalError as error:
        if "is locked" not in str(error):  # sqlite_errorcode needs Python 3.11
            raise
        return False
    return True
