"""Run by test_ledger.py: processes compete for a ledger, while some are killed at random.

Each holder also takes a kernel lock for its device, which the kernel drops when it dies. So a
double booking shows as a lock that cannot be had, with no reliance on the ledger itself.
"""

import fcntl
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from gpuhal.scheduling import Pool, Request, read_juice

COMPETITORS, KILLS, ROUNDS, DEVICES = 32, 12, 2, 8
MACHINE = read_juice(json.dumps([{"vram": 8}] * DEVICES))


def compete(folder, rng):
    pool = Pool(MACHINE, folder / "leases.db")
    for turn in range(ROUNDS):
        exclusive = rng.random() < 0.6
        request = Request(rng.randint(1, 3), memory_bytes=4, exclusive=exclusive)
        with pool.acquire(request, timeout=150) as lease:
            # A device has two halves: an exclusive lease needs both, and a shared one either.
            held = []
            for device in lease.devices:
                halves = (lock(folder / f"{device.index}.{half}") for half in "ab")
                got = list(halves) if exclusive else [next(filter(None, halves), None)]
                assert all(got), f"{device.id} is booked twice"
                held += got
            time.sleep(rng.uniform(0.1, 0.3))  # long enough for others to be granted theirs
            if turn == 0 and rng.random() < 0.15:
                os.kill(os.getpid(), signal.SIGKILL)
            for descriptor in held:
                os.close(descriptor)


def lock(path):
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return os.close(descriptor)
    return descriptor


def start(folder, seed):
    if pid := os.fork():
        return pid
    try:
        compete(folder, random.Random(seed))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    rng = random.Random(0)
    pids = [start(Path(sys.argv[1]), seed) for seed in range(COMPETITORS)]
    for pid in rng.sample(pids, KILLS):
        time.sleep(rng.random() / 3)
        os.kill(pid, signal.SIGKILL)  # unreaped so far, so the pid is still ours
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]))
