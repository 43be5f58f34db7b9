"""A running machine: its chips, its clock, and the changes that fall due."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from gpuhal import SETTINGS, DeviceLost, GpuHalError, InputError, NoPermission
from gpuhal_mock.changes import Change, parse_change
from gpuhal_mock.checks import Mistake
from gpuhal_mock.chip import Chip, Clock
from gpuhal_mock.choices import choices_of
from gpuhal_mock.profile import Profile, parse_profile
from gpuhal_mock.timeline import SharedTimeline, Timeline

T = TypeVar("T")

POLL_SECONDS = 0.01
_GRAVEST_FIRST = ("crash", "hang", "lose", "deny")


def _segfault() -> NoReturn:
    import ctypes

    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a planned crash needs no core file
    ctypes.string_at(0)
    raise SystemError("reading address 0 did not crash")


def _obstacle(chip: Chip, part: str) -> str | None:
    """The kind of fault that stands in the way of a call to this part, if any does."""
    parts = (part,) if part == "open" else (None, part, "settings" if part == "writes" else None)
    kinds = {fault.kind for fault in chip.faults if fault.options.get("only") in parts}
    return next((kind for kind in _GRAVEST_FIRST if kind in kinds), None)


class Machine:
    """`with machine:` takes its lock and brings it up to date. Nothing waits inside that."""

    def __init__(
        self, profile: Profile, timeline: Timeline, origin: float, *, real_time: bool = True
    ) -> None:
        self.seats, self.source = profile.seats, profile.source
        self.clock = Clock(origin)
        self.chips: list[Chip] = []
        self.chips += [Chip(seat, self.clock, self.chips) for seat in self.seats]
        self._timeline = timeline
        self._lock = threading.Lock()
        self._started = time.monotonic() - (time.time() - origin) if real_time else None
        self._advanced = 0.0
        self._order = itertools.count()
        self._due: list[tuple[float, bool, int, Change]] = []
        for change in profile.schedule.values():
            heapq.heappush(self._due, (change.at, True, next(self._order), change))

    @classmethod
    def from_profile(cls, profile: Profile, origin: float) -> Machine:
        check_schedule(profile)
        return cls(profile, Timeline(), origin)

    @classmethod
    def from_timeline(cls, timeline: SharedTimeline) -> Machine:
        origin, real_time, source, text, seed = timeline.header
        return cls(parse_profile(text, source, seed), timeline, origin, real_time=real_time)

    def __enter__(self) -> Machine:
        self._lock.acquire()
        try:
            self._catch_up()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def time(self) -> float:
        """The simulated time, in seconds since the epoch."""
        with contextlib.suppress(GpuHalError), self:
            pass
        return self.clock.origin + self.clock.now

    def call(self, chip: Chip, part: str, read: Callable[[Chip], T]) -> T:
        """Make a call as a driver would: past the chip's faults, or not at all."""
        while True:
            with self:
                if not chip.faults or (obstacle := _obstacle(chip, part)) is None:
                    return read(chip)
            if obstacle == "crash":
                _segfault()
            if obstacle == "lose":
                raise DeviceLost("the device has fallen off the bus")
            if obstacle == "deny":
                raise NoPermission("the driver denies access to this device")
            time.sleep(POLL_SECONDS)

    def submit(self, entry: Mapping[str, Any], seconds: float | None = None) -> None:
        """Make a change now, for so many seconds, or raise why not. The caller holds the lock."""
        stamped = {**entry, "at": self.clock.now}
        if seconds is not None:
            stamped["until"] = self.clock.now + seconds
        change = self._parse(stamped)
        for index in change.devices if change.kind != "advance" else ():
            self.chips[index].check(change)
        self._timeline.add(stamped)
        self._catch_up()

    def post(self, entry: Mapping[str, Any]) -> None:
        """Make a change that cannot be refused, without the lock."""
        with contextlib.suppress(DeviceLost):
            self._timeline.add({**entry, "at": self.clock.now})

    def _parse(self, entry: Mapping[str, Any]) -> Change:
        change = parse_change(entry, self.seats)
        if change.kind == "set" and "value" in change.options:
            name, value = change.options["name"], change.options["value"]
            try:
                for index in change.devices:
                    SETTINGS[name].check(value, choices_of(self.seats[index].model)[name])
            except ValueError as error:
                raise Mistake(str(error), "value") from None
        return change

    def _catch_up(self) -> None:
        try:
            for entry in self._timeline.news():
                change = self._parse(entry)
                self.run_until(change.at)
                if change.kind == "advance":
                    self._advanced += change.options["seconds"]
                else:
                    self._begin(change)
        except Mistake as mistake:
            where = getattr(self._timeline, "path", self.source)
            raise InputError(f"{where}: the timeline is damaged: {mistake}") from None
        passed = 0 if self._started is None else time.monotonic() - self._started
        self.run_until(self._advanced + passed)

    def run_until(self, moment: float) -> dict[Change, GpuHalError]:
        """Let time pass. Gives the scheduled changes that a chip refused, with the reason."""
        refused = {}
        while self._due and self._due[0][0] <= moment:
            at, begins, _, change = heapq.heappop(self._due)
            self.clock.now = max(self.clock.now, at)
            if not begins:
                for index in change.devices:
                    self.chips[index].end(change)
            elif error := self._begin(change):
                refused[change] = error
        self.clock.now = max(self.clock.now, moment)
        return refused

    def _begin(self, change: Change) -> GpuHalError | None:
        refusal = None
        for index in change.devices:
            try:
                self.chips[index].check(change)
            except GpuHalError as error:
                refusal = error  # as with a job that finds no room: it never starts
            else:
                self.chips[index].begin(change)
        if change.until is not None:
            heapq.heappush(self._due, (change.until, False, next(self._order), change))
        return refusal


def check_schedule(profile: Profile) -> None:
    """Rehearse a profile, so that a process that would not fit is a mistake and not a surprise."""
    starts = [change.at for change in profile.schedule.values() if change.kind == "process"]
    if starts:
        refused = Machine(profile, Timeline(), 0).run_until(max(starts))
        for key, change in profile.schedule.items():
            if change in refused:
                raise InputError(f"{profile.source}: {key}: {refused[change]}")
