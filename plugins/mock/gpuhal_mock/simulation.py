"""A machine that a test drives."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import time
import weakref
from typing import Any

import gpuhal
from gpuhal_mock.changes import FIRST_PID, LONGEST_SECONDS, SECONDS
from gpuhal_mock.checks import Mistake, number, under
from gpuhal_mock.machine import Machine, check_schedule
from gpuhal_mock.profile import SEED, parse_profile, read_profile
from gpuhal_mock.timeline import Header, SharedTimeline

# What `host.device` takes, "all", or a device or its record from a host or a snapshot.
Target = int | str | gpuhal.PciAddress | gpuhal.Device | gpuhal.DeviceInfo

_OWN_PIDS = FIRST_PID + 50_000  # those below are for profiles


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's simulation
        shutil.rmtree(folder, ignore_errors=True)


class Simulation:
    """One machine, shared by every host that opens `plugin`, in any process.

    `profile` is a built-in name or a TOML file. Time stands still between calls to `advance`,
    unless `real_time` lets it pass too. `seed` replaces the profile's, and so the devices' ids.
    A load or a fault lasts for `seconds` of simulated time, or else until it is ended.
    """

    def __init__(
        self,
        profile: str | os.PathLike[str] = "mixed",
        *,
        seed: int | None = None,
        real_time: bool = False,
    ) -> None:
        source = os.fspath(profile)
        text = read_profile(source)
        with under("seed"):
            parsed = parse_profile(text, source, None if seed is None else SEED(seed))
        check_schedule(parsed)
        folder = tempfile.mkdtemp(prefix="gpuhal-simulation-")
        # Not a finalizer: hosts may go on using `plugin` after this object is dropped.
        self._end = functools.partial(_remove, folder, os.getpid())
        atexit.register(self._end)
        self._closed = False
        header = Header(time.time(), bool(real_time), source, text, seed)
        self._timeline = SharedTimeline.create(os.path.join(folder, "timeline.jsonl"), header)
        self._machine = Machine(parsed, self._timeline, header.origin, real_time=real_time)
        self._hosts: weakref.WeakSet[gpuhal.Host] = weakref.WeakSet()
        self._last_pid = _OWN_PIDS
        self._places: dict[str | gpuhal.PciAddress, tuple[int, int | None]] = {}
        for seat in parsed.seats:
            self._places[seat.uuid] = self._places[seat.address] = seat.index, None
            self._places |= {it.uuid: (seat.index, n) for n, it in enumerate(seat.slices)}

    @property
    def plugin(self) -> str:
        """For `gpuhal.open`, `gpuhal -p` or GPUHAL_PLUGINS, until `close` or exit."""
        return f"mock:{self._timeline.path}"

    @property
    def elapsed_seconds(self) -> float:
        with self._running() as machine:
            return machine.clock.now

    def open(self, **options: Any) -> gpuhal.Host:
        """`gpuhal.open` on this machine. The host is closed with the simulation at the latest."""
        self._running()
        host = gpuhal.open(self.plugin, **options)
        self._hosts.add(host)
        return host

    def advance(self, seconds: float) -> None:
        """Let simulated time pass, at once."""
        with self._running() as machine:
            with under("seconds"):
                number(0, LONGEST_SECONDS - machine.clock.now)(seconds)
            machine.submit({"kind": "advance", "device": "all", "seconds": seconds})

    def load(
        self,
        device: Target,
        ratio: float = 1.0,
        *,
        workload: str = "tensor",
        seconds: float | None = None,
    ) -> None:
        """Keep a device or a slice this busy, in place of its earlier load. 0 is idle."""
        self._change("load", device, seconds, ratio=ratio, workload=workload)

    def start_process(
        self,
        device: Target,
        memory_bytes: int = 0,
        *,
        name: str | None = None,
        pid: int | None = None,
        seconds: float | None = None,
    ) -> int:
        """List a process that holds memory, and give its pid. Raises `OutOfMemory` if it must."""
        if pid is None:
            with self._running():
                pid = self._last_pid = self._last_pid + 1
        self._change("process", device, seconds, pid=pid, memory_bytes=memory_bytes, name=name)
        return pid

    def end_process(self, pid: int) -> None:
        """It does nothing if the process has ended already."""
        self._change("end_process", "all", None, pid=pid)

    def lose(self, device: Target, *, seconds: float | None = None) -> None:
        """The device falls off the bus. Its load and its processes end."""
        self._change("lose", device, seconds)

    def hang(
        self, device: Target, *, only: str | None = None, seconds: float | None = None
    ) -> None:
        """Calls on the device, or `only` those to one part, block until the fault ends."""
        self._change("hang", device, seconds, only=only)

    def crash(
        self, device: Target, *, only: str | None = None, seconds: float | None = None
    ) -> None:
        """Calls on the device segfault. Without isolation, that ends the calling process."""
        self._change("crash", device, seconds, only=only)

    def deny(
        self, device: Target, *, only: str | None = None, seconds: float | None = None
    ) -> None:
        """Calls on the device raise `NoPermission`."""
        self._change("deny", device, seconds, only=only)

    def xid(self, device: Target, code: int, *, seconds: float | None = None) -> None:
        """Raise an Xid event, which counts against health until it is acknowledged or ends."""
        self._change("xid", device, seconds, code=code)

    def ecc(
        self,
        device: Target,
        *,
        corrected: int = 0,
        uncorrected: int = 0,
        seconds: float | None = None,
    ) -> None:
        """Add memory errors. Uncorrected ones also cost a row or a page."""
        self._change("ecc", device, seconds, corrected=corrected, uncorrected=uncorrected)

    def overheat(
        self, device: Target, celsius: float | None = None, *, seconds: float | None = None
    ) -> None:
        """Hold the chip at a temperature: by default, just past its slowdown threshold."""
        self._change("overheat", device, seconds, celsius=celsius)

    def power_brake(self, device: Target, *, seconds: float | None = None) -> None:
        """The power supply cuts the clocks to a quarter."""
        self._change("power_brake", device, seconds)

    def drop_link(self, device: Target, link: int = 0, *, seconds: float | None = None) -> None:
        """Take one of the device's direct links down, at both ends."""
        self._change("drop_link", device, seconds, link=link)

    def narrow_pcie(self, device: Target, lanes: int, *, seconds: float | None = None) -> None:
        """The PCIe link runs on this many lanes."""
        self._change("narrow_pcie", device, seconds, lanes=lanes)

    def recover(self, device: Target = "all") -> None:
        """End the faults in force. A hot chip still needs time to cool."""
        self._change("recover", device, None)

    def reset(self, device: Target = "all") -> None:
        """As a reboot does: recover, end loads and processes, and apply pending settings."""
        self._change("reset", device, None)

    def close(self) -> None:
        """Close the hosts from `open`. To any other host, every device is lost from now on."""
        self._closed = True
        atexit.unregister(self._end)
        self._end()  # first, since it ends every hang
        for host in list(self._hosts):
            host.close()

    def __enter__(self) -> Simulation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _running(self) -> Machine:
        if self._closed:
            raise gpuhal.Closed("this simulation is closed")
        return self._machine

    def _place(self, target: Target) -> tuple[object, int | None]:
        record = getattr(target, "info", target)
        key = record.uuid if isinstance(record, gpuhal.DeviceInfo) else record
        if not isinstance(key, str | gpuhal.PciAddress) or key == "all":
            return key, None
        with contextlib.suppress(ValueError):
            key = gpuhal.PciAddress.parse(str(key))
        if key in self._places:
            return self._places[key]
        start = str(key).casefold()
        found = [
            it for it in self._places if isinstance(it, str) and it.casefold().startswith(start)
        ]
        if len(found) == 1 and start:
            return self._places[found[0]]
        cause = "more than one" if len(found) > 1 else "no"
        raise Mistake(f"{cause} device of this simulation has the id {str(key)!r}", "device")

    def _change(self, kind: str, target: Target, seconds: float | None, **options: object) -> None:
        device, partition = self._place(target)
        if kind in ("load", "process"):  # a fault in a slice is a fault in its chip
            options["partition"] = partition
        with under("seconds"):
            if seconds is not None and not SECONDS(seconds):
                raise Mistake("expected more than 0")
        given = {key: value for key, value in options.items() if value is not None}
        with self._running() as machine:
            machine.submit({"kind": kind, "device": device, **given}, seconds)
