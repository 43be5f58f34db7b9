"""What a job that the user supplies must do to the readings."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.process import describe_exit, kill_group, last_words
from gpuhal.conformance.readings import MIB, listed, optional, read, shown
from gpuhal.conformance.rule import Failure, Steps, rule
from gpuhal.model.errors import NotSupported
from gpuhal.protocols import Device

_SIGNS = ("utilization_ratio", "memory_used_bytes")
_BUSY_RATIO = 0.05
_PATIENCE_SECONDS = 120  # a framework can take a minute to start
_STEP_SECONDS = 0.05


@contextlib.contextmanager
def _running(device: Device, bench: Bench, output: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    confinement = optional(bench.host.environment, [device]) or {}
    job = subprocess.Popen(
        bench.options.load,
        env={**os.environ, **confinement, "GPUHAL_DEVICE": device.info.id},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        bench.tell("load_started", job.pid)
        yield job
    finally:
        kill_group(job.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(min(2, bench.options.timeout / 2))
        kill_group(job.pid)
        bench.tell("load_ended", job.pid)


@rule(
    "LOD-001",
    "While the load command runs, utilization reaches 5% and used memory rises.",
    cause="a reading that is stuck or has a wrong scale, or a command that uses another device",
    stage="load",
)
def load_shows(device: Device, bench: Bench) -> Steps:
    if device.partitions():
        raise NotSupported("work runs on the chip's partitions")
    first = read(device, _SIGNS)
    # The least so far, since another job may free memory meanwhile.
    least_used, busiest, rise = first.get(_SIGNS[1], 0), first.get(_SIGNS[0], 0), 0.0
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with tempfile.TemporaryFile() as output, _running(device, bench, output) as job:
        while job.poll() is None and time.monotonic() < deadline:
            yield _STEP_SECONDS
            sample = read(device, _SIGNS)
            used = sample.get(_SIGNS[1], least_used)
            least_used = min(least_used, used)
            busiest, rise = max(busiest, sample.get(_SIGNS[0], 0)), max(rise, used - least_used)
            shows = dict(zip(_SIGNS, (busiest >= _BUSY_RATIO, rise >= MIB), strict=True))
            if all(shows[name] for name in first) and not job.poll():
                return
        if status := job.poll():
            seen = f"it {describe_exit(status)}: {last_words(output) or 'no output'}"
            raise Failure("the load command to work", seen, "a mistake in the command")
    seen = f"utilization of at most {busiest:.3g}, and {shown('used_bytes', rise)} more in use"
    raise Failure(f"the load to show in {listed(first)}", seen)
