"""Opens what the plugin's argument names: a profile, a simulation's timeline or a recording."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterable, Mapping, Sequence

from gpuhal import Backend, Link, sdk
from gpuhal_mock import PROFILES
from gpuhal_mock.confinement import confinement
from gpuhal_mock.device import SimulatedDevice
from gpuhal_mock.machine import Machine
from gpuhal_mock.parts import link_between
from gpuhal_mock.profile import parse_profile, read_profile
from gpuhal_mock.timeline import SharedTimeline, is_timeline


class SimulatedBackend(sdk.BaseBackend):
    def __init__(self, machine: Machine) -> None:
        for chip in machine.chips:
            machine.call(chip, "open", lambda _: None)
        self._machine = machine
        self._simulated = [SimulatedDevice(machine, chip) for chip in machine.chips]
        drivers = {f"{it.model.vendor} driver": it.model.driver_version for it in machine.seats}
        super().__init__(self._simulated, detail=f"simulates {machine.source}", versions=drivers)

    def environment(self, devices: Sequence[SimulatedDevice]) -> Mapping[str, str]:
        # A profile may make a vendor up, and its devices should still take jobs.
        return confinement([it.info for it in devices], otherwise=["CUDA_VISIBLE_DEVICES"])

    def links(self, devices: Sequence[SimulatedDevice]) -> Iterable[Link]:
        chips = [device.chip for device in devices]
        for position, chip in enumerate(chips):
            with self._machine:  # a row at a time, so that other calls get their turn
                row = [link_between(chip, it) for it in itertools.islice(chips, position + 1, None)]
            yield from row

    def close(self) -> None:
        for device in self._simulated:
            device.close()


def _opened_at() -> float:
    """When the host opened, which for a restarted worker was long ago."""
    now = time.time()
    try:
        opened_at = float(os.environ.get("GPUHAL_OPENED_AT", now))
    except ValueError:
        return now
    return opened_at if 0 < opened_at <= now else now


def open_backend(argument: str) -> Backend:
    path = os.path.expanduser(argument)
    if argument not in PROFILES and (os.path.exists(path) or "+" in path):
        if is_timeline(path):
            return SimulatedBackend(Machine.from_timeline(SharedTimeline(path)))
        from gpuhal_mock.replay import open_if_recording

        if (recording := open_if_recording(argument)) is not None:
            return recording
    profile = parse_profile(read_profile(argument), argument)
    return SimulatedBackend(Machine.from_profile(profile, _opened_at()))
