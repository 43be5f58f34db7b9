import contextlib
import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import pytest

from gpuhal.scheduling import (
    LedgerError,
    Pool,
    Request,
    Unsatisfiable,
    default_ledger,
    read_juice,
    read_leases,
    revoke_lease,
)
from support.command import run_gpuhal
from support.machines import GIB, indices, machine
from support.waiting import until

HERE = Path(__file__).parent
HOLD = """if True:
    import sys
    from gpuhal.scheduling import *
    Pool(read_juice('[{}, {}]'), sys.argv[1]).acquire(Request(int(sys.argv[2])), wait=True)
    print(flush=True)
    sys.stdin.read()
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to others")


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "leases.db"


@contextlib.contextmanager
def holder(ledger, count=1):
    command = [sys.executable, "-c", HOLD, ledger, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def execute(ledger, script):
    with contextlib.closing(sqlite3.connect(ledger)) as connection:
        connection.executescript(script)


def rewrite(ledger, table, change):
    with contextlib.closing(sqlite3.connect(ledger)) as connection, connection:
        ((text,),) = connection.execute(f"SELECT record FROM {table}")
        change(record := json.loads(text))
        row = (text := json.dumps(record)), zlib.crc32(text.encode())
        connection.execute(f"UPDATE {table} SET record = ?, checksum = ?", row)


def is_refused(pool):
    with contextlib.suppress(Unsatisfiable), pool.acquire(Request()):
        return False
    return True


def test_32_processes_never_book_twice_though_some_are_killed(tmp_path, ledger):
    done = subprocess.run(
        [sys.executable, HERE / "competitors.py", tmp_path], capture_output=True, text=True
    )
    assert done.stderr == ""
    codes = json.loads(done.stdout)
    assert len(codes) == 32 and set(codes) == {0, -signal.SIGKILL}
    assert Pool(read_juice(json.dumps([{}] * 8)), ledger).acquire(Request(8))


def test_a_dead_owners_lease_is_reclaimed_even_before_it_is_reaped(ledger):
    with holder(ledger, 2) as owner:
        owner.stdout.readline()
        pool = Pool(read_juice("[{}, {}]"), ledger)
        assert is_refused(pool)
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        assert pool.acquire(Request(2))


def test_an_attached_process_keeps_the_lease_when_its_owner_is_gone(ledger):
    lease = Pool(machine(1), ledger).acquire(Request())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        lease.attach(job.pid)
        rewrite(ledger, "leases", lambda record: record["holders"][0].update(start_ticks=1))
        assert len(read_leases(ledger)) == 1
    assert read_leases(ledger) == ()
    for pid in (0, -1, 2**70):
        with pytest.raises(ValueError, match="not a pid"):
            lease.attach(pid)


@pytest.mark.parametrize(
    ("changes", "lives"),
    [
        pytest.param({}, True, id="unchanged"),
        pytest.param({"start_ticks": 1}, False, id="its pid was reused"),
        pytest.param({"boot_id": "earlier"}, False, id="the machine rebooted"),
        pytest.param({"pid": 2**31 - 1}, False, id="no such pid"),
        pytest.param({"pid": 2**31 - 1, "namespaces": "pid:[1]"}, True, id="in a container"),
        pytest.param({"boot_id": "earlier", "namespaces": "pid:[1]"}, False, id="both"),
    ],
)
def test_only_what_is_shown_dead_is_reclaimed(ledger, changes, lives):
    pool = Pool(machine(1), ledger)
    pool.acquire(Request())
    rewrite(ledger, "leases", lambda record: record["holders"][0].update(changes))
    assert is_refused(pool) == lives


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_waiter_that_dies_or_stops_does_not_hold_up_the_queue(ledger, fate):
    pool = Pool(read_juice("[{}, {}]"), ledger)
    pool.acquire(Request())
    with holder(ledger, 2) as waiter:
        until(lambda: is_refused(pool))
        with contextlib.closing(sqlite3.connect(ledger, timeout=60)) as connection:
            connection.execute("BEGIN EXCLUSIVE")  # so that it does not stop holding the lock
            waiter.send_signal(fate)
            os.waitid(os.P_PID, waiter.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        if fate == signal.SIGSTOP:
            rewrite(ledger, "waiters", lambda it: it.update(renewed_at=it["renewed_at"] - 31))
        assert not is_refused(pool)


def test_a_lease_is_revoked_by_its_id(ledger):
    lease = Pool(machine(1), ledger).acquire(Request())
    revoke_lease(ledger, lease.id)
    assert read_leases(ledger) == ()
    with pytest.raises(LedgerError, match="has no lease"):
        revoke_lease(ledger, lease.id)


def test_a_format_1_ledger_always_opens(ledger):
    execute(ledger, (HERE / "ledger-format-1.sql").read_text())
    (lease,) = read_leases(ledger)
    assert (lease.label, lease.uid, lease.exclusive) == ("python train.py", 1000, False)
    assert [(each.id, each.memory_bytes) for each in lease.devices] == [("GPU-0", 20 * GIB)]
    assert indices(Pool(machine(2), ledger).acquire(Request()).devices) == [1]


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (edit(lambda data: b""), "empty"),
        (edit(lambda data: b"x"), "not a"),
        (edit(lambda data: b"my notes\n" * 500), "damaged or not a ledger"),
        (edit(lambda data: data[:5000]), "damaged"),
        (edit(lambda data: data[:4096] + bytes(4096) + data[8192:]), "damaged"),
        (edit(lambda data: data.replace(b"GPU-0", b"GPU-7")), "checksum"),
        (edit(lambda data: data.replace(b"GPU-0", b"GPU-\xff")), "ledger"),
        (lambda path: rewrite(path, "leases", lambda it: it.update(holders=3)), "holders"),
        (lambda path: execute(path, "DROP TABLE leases"), "damaged"),
        (lambda path: execute(path, "CREATE VIEW more AS SELECT 1"), "damaged"),
        (lambda path: execute(path, "PRAGMA application_id=0"), "not a gpuhal ledger"),
        (lambda path: execute(path, "PRAGMA user_version=2"), "format 2.*upgrade"),
    ],
)
def test_a_damaged_foreign_or_newer_ledger_is_reported_and_left_untouched(ledger, harm, cause):
    pool = Pool(machine(2), ledger)
    lease = pool.acquire(Request())
    harm(ledger)
    before = ledger.read_bytes()
    for use in (lambda: Pool(machine(2), ledger), lambda: pool.acquire(Request()), lease.release):
        with pytest.raises(LedgerError, match=cause) as caught:
            use()
        assert str(ledger) in str(caught.value)
    assert ledger.read_bytes() == before
    assert list(ledger.parent.iterdir()) == [ledger]


def test_a_ledger_that_vanishes_is_not_started_anew_beneath_a_pool(ledger):
    pool = Pool(machine(1), ledger)
    ledger.unlink()
    with pytest.raises(LedgerError, match="No such file"):
        pool.acquire(Request())


def test_a_ledger_may_have_any_name(tmp_path):
    path = tmp_path / "a b?mode=ro#%41.db"
    Pool(machine(1), path).acquire(Request())
    assert list(tmp_path.iterdir()) == [path] and len(read_leases(path)) == 1


def test_what_is_not_a_ledgers_own_file_is_refused(tmp_path, ledger):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "dangling").symlink_to(tmp_path / "target")
    for name in ("fifo", "dangling", ".", "missing/leases.db"):
        with pytest.raises(LedgerError):
            Pool(machine(1), tmp_path / name)
    assert not (tmp_path / "target").exists()
    pool, notes = Pool(machine(1), ledger), tmp_path / "notes"
    notes.write_text("mine")
    for link in (os.symlink, os.link):
        link(notes, f"{ledger}-journal")
        with pytest.raises(LedgerError, match="journal"):
            pool.acquire(Request())
        os.unlink(f"{ledger}-journal")
    assert notes.read_text() == "mine"


@as_root
def test_another_users_link_is_not_followed(tmp_path, ledger):
    Pool(machine(1), ledger)
    (link := tmp_path / "link").symlink_to(ledger)
    assert read_leases(link) == ()
    os.lchown(link, 12345, 12345)
    with pytest.raises(LedgerError, match="another user's symbolic link"):
        Pool(machine(1), link)


@pytest.mark.parametrize(
    ("folder", "file"), [(0o700, 0o600), (0o755, 0o644), (0o2775, 0o664), (0o1777, 0o600)]
)
def test_a_new_ledger_is_writable_by_those_who_own_its_folder(tmp_path, ledger, folder, file):
    tmp_path.chmod(folder)
    Pool(machine(1), ledger)
    assert stat.S_IMODE(ledger.stat().st_mode) == file


def test_the_default_ledger_is_private_unless_it_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUHAL_LEDGER", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = default_ledger(tmp_path / "absent").parent
    assert (folder, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path / "gpuhal", 0o700)
    folder.chmod(0o777)
    with pytest.raises(LedgerError, match="writable by nobody else"):
        default_ledger(tmp_path / "absent")
    monkeypatch.setenv("GPUHAL_LEDGER", "named.db")
    assert default_ledger() == Path("named.db")


@as_root
def test_the_machines_ledger_is_used_only_in_a_folder_that_root_gave_to_a_group(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("GPUHAL_LEDGER", raising=False)
    os.chown(tmp_path, 0, 12345)
    tmp_path.chmod(0o2775)
    Pool(machine(1), default_ledger(tmp_path))
    assert (tmp_path / "leases.db").stat().st_gid == 12345
    for owner, mode in ((12345, 0o2775), (0, 0o2777), (0, 0o775), (0, 0o3775)):
        os.chown(tmp_path, owner, 12345)
        tmp_path.chmod(mode)
        with pytest.raises(LedgerError, match="install -d"):
            default_ledger(tmp_path)


@as_root
def test_a_groups_users_share_a_ledger_and_others_only_read_it():
    script = """if True:
        import os, sys, gpuhal
        from gpuhal.scheduling import *
        snapshot, ledger = read_juice('[{}, {}, {}]'), sys.argv[1]
        read_leases(sys.argv[2])  # loads what other users may not be able to
        for uid, groups in ((12001, [12345]), (12002, [12345]), (12003, [])):
            if os.fork() == 0:
                os.umask(0o077), os.setgroups(groups), os.setgid(uid), os.setuid(uid)
                try:
                    lease = Pool(snapshot, ledger).acquire(Request())
                    lease.attach(os.getppid())
                    print(lease.devices[0].id)
                    if uid == 12002:
                        revoke_lease(ledger, read_leases(ledger)[0].id)
                except gpuhal.GpuHalError as error:
                    print(type(error).__name__, [each.uid for each in read_leases(ledger)])
                sys.exit()
            os.wait()
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # tmp_path is closed to others
        os.chown(folder, 0, 12345)
        os.chmod(folder, 0o2775)
        Pool(machine(1), f"{folder}/other.db").acquire(Request())
        command = [sys.executable, "-c", script, f"{folder}/leases.db", f"{folder}/other.db"]
        assert subprocess.check_output(command, text=True).splitlines() == [
            "juice#0",
            "juice#1",
            "NoPermission [12001, 12002]",
            "LedgerError [12001, 12002]",
        ]


def test_the_leases_command(ledger):
    assert json.loads(run_gpuhal("leases", "--json", "--ledger", ledger).stdout)["leases"] == []
    assert not ledger.exists()
    request = Request(2, memory_bytes=20 * GIB)
    lease = Pool(machine(2), ledger).acquire(request, label="\x1b[2Jtrain")
    row = run_gpuhal("leases", env={"GPUHAL_LEDGER": str(ledger)}).stdout.splitlines()[1].split()
    assert row[0] == lease.id
    assert row[2:] == [str(os.getpid()), "0,1", "20", "GiB", "exclusive", r"\x1b[2Jtrain"]
    revoked = run_gpuhal("leases", "--json", "--ledger", ledger, "--revoke", lease.id)
    assert json.loads(revoked.stdout) == {"ledger": str(ledger), "leases": []}
    ledger.write_text("junk" * 100)
    failed = run_gpuhal("leases", "--ledger", ledger)
    assert (failed.returncode, failed.stderr.count("\n")) == (2, 1)
