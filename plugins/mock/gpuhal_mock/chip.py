"""One chip's state, and what each change does to it. The machine's lock guards all of it."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from gpuhal import DeviceLost, Event, EventKind, NotSupported, ThrottleReason, sdk
from gpuhal_mock.changes import FAULTS, Change
from gpuhal_mock.choices import WAIT_FOR_RESET, choices_of
from gpuhal_mock.layout import Seat
from gpuhal_mock.occupancy import Occupancy
from gpuhal_mock.physics import Demand, Phase, Physics
from gpuhal_mock.workloads import WORKLOADS

_UPTIME_SECONDS = 3600  # the driver loaded this long before time 0
_PHASES_KEPT = 16
MEMORY_HOTTER_CELSIUS = 6
ERROR_KINDS = ("corrected", "uncorrected")


class Clock:
    """`now` is seconds since the machine started, which was at the epoch time `origin`."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.now = 0.0


class Chip:
    def __init__(self, seat: Seat, clock: Clock, chips: list[Chip]) -> None:
        self.seat, self.model, self.clock = seat, seat.model, clock
        self.neighbours = chips  # all of the machine's, by index
        self.memory = Occupancy(seat)
        self.faults: list[Change] = []
        self.settings: dict[str, Any] = {}
        self.pending: dict[str, Any] = {}
        self.errors: Counter[str] = Counter()
        self.lifetime_errors: Counter[str] = Counter()
        self.repairs = 0  # rows remapped or pages retired
        self.events: list[Event] = []
        self.xids: dict[Change, int] = {}  # each with its position among the events
        self.bookmarks: dict[str, int] = {}
        self.links_up = tuple(range(len(seat.ports)))
        self._loads: list[Change] = []
        self._physics = Physics(seat)
        self._demand = self._current_demand()
        self.history = deque([self._physics.first(self._demand, _UPTIME_SECONDS)], _PHASES_KEPT)

    def settle(self) -> None:
        """Go through the phases that have ended by now."""
        while (last := self.history[-1]).end <= self.clock.now:
            self._enter(self._physics.after(last, self._demand, last.end))

    @property
    def phase(self) -> Phase:
        self.settle()
        return self.history[-1]

    @property
    def celsius(self) -> float:
        return self.phase.celsius(self.clock.now)

    @property
    def pcie_lanes(self) -> int:
        return self._demand.pcie_lanes

    def total(self, key: str) -> float:
        return self.phase.total(key, self.clock.now)

    def setting(self, name: str) -> Any:
        return self.settings.get(name, choices_of(self.model)[name].default)

    def fault(self, kind: str) -> Change | None:
        return next((each for each in reversed(self.faults) if each.kind == kind), None)

    def is_too_hot(self) -> bool:
        return bool(self.celsius >= self.setting("temperature_slowdown_celsius"))

    def throttle_reasons(self) -> frozenset[ThrottleReason]:
        if not self.model.has("throttle_causes"):  # its driver says only that it is held back
            held_back = self.phase.reasons - {ThrottleReason.IDLE}
            return frozenset([ThrottleReason.OTHER] if held_back else [])
        if not self.is_too_hot():
            return self.phase.reasons
        hardware = {ThrottleReason.HARDWARE_THERMAL, ThrottleReason.HARDWARE_SLOWDOWN}
        return self.phase.reasons | hardware

    def repair_is_pending(self) -> bool:
        return any(each.options.get("uncorrected") for each in self.faults)

    def check(self, change: Change) -> None:
        """Raise what the driver would, if the change cannot happen now."""
        options = change.options
        size = options.get("memory_bytes", options.get("bytes", -1))
        if size >= 0:
            if self.fault("lose"):
                raise DeviceLost("the device has fallen off the bus")
            mode = self.setting("compute_mode")
            self.memory.check_room(change.partition, options["pid"], size, mode)
        elif change.kind == "ecc" and not self.setting("ecc_mode"):
            raise NotSupported("ECC is turned off")

    def begin(self, change: Change) -> None:
        self.settle()  # so that events stay in order
        if change.kind in FAULTS:
            self.faults.append(change)
        if change.kind in _EFFECTS:
            _EFFECTS[change.kind](self, change)
        self._follow_up()

    def end(self, change: Change) -> None:
        for active in (self._loads, self.memory.simulated):
            if change in active:
                active.remove(change)
        if change in self.faults:
            self.faults.remove(change)
            self.xids.pop(change, None)
            if change.kind == "ecc" and not self.fault("ecc"):
                self.errors.clear()
        self._follow_up()

    def _follow_up(self) -> None:
        for index in {self.seat.index, *(port.device for port in self.seat.ports if port)}:
            self.neighbours[index]._adjust()

    def _adjust(self) -> None:
        self.links_up = tuple(n for n in range(len(self.seat.ports)) if self._link_is_up(n))
        if (demand := self._current_demand()) != self._demand:
            last, self._demand = self.phase, demand
            self._enter(self._physics.after(last, demand, self.clock.now))

    def _enter(self, phase: Phase) -> None:
        if phase.sm_mhz != self.history[-1].sm_mhz:
            self.events.append(Event(kind=EventKind.CLOCK, time=self.clock.origin + phase.start))
        self.history.append(phase)

    def _raise_event(self, kind: EventKind, code: int | None = None) -> None:
        self.events.append(Event(kind=kind, time=self.clock.origin + self.clock.now, code=code))

    def _link_is_up(self, link: int) -> bool:
        far = self.seat.ports[link]
        ends = [(self, link), *([(self.neighbours[far.device], far.link)] if far else [])]
        return not any(
            fault.kind == "drop_link" and fault.options.get("link", 0) == number
            for chip, number in ends
            for fault in chip.faults
        )

    def _work(self) -> dict[str, float]:
        """The latest load on each slice, or on the whole. A slice's own keys start with `N/`."""
        work: dict[str, float] = defaultdict(float)
        shares = {n: each.share for n, each in enumerate(self.seat.slices)}
        for partition, share in shares.items() or [(None, 1)]:
            loads = (each for each in reversed(self._loads) if each.partition in (None, partition))
            if (load := next(loads, None)) and (ratio := load.options.get("ratio", 1)):
                workload = WORKLOADS[load.options.get("workload", "tensor")]
                for key, level in {**workload, "load": 1}.items():
                    work[key] += level * ratio * share
                    if partition is not None:
                        work[f"{partition}/{key}"] = level * ratio
        return dict(work)

    def _clocks_mhz(self, busy: bool) -> tuple[tuple[float, float], int]:
        model, steps = self.model, self.model.memory_mhz
        chosen = self.setting("application_clocks_hertz")
        memory, sm = (hertz / sdk.MEGA for hertz in chosen)
        untouched = chosen == choices_of(model)["application_clocks_hertz"].default
        if self.setting("auto_boost") if model.has("auto_boost") else untouched:
            sm = model.max_sm_mhz
        if model.has("idle_states") and not busy:
            memory = steps[0]
        if locked := self.settings.get("locked_memory_clock_hertz"):
            memory = min(max(memory, locked[0] / sdk.MEGA), locked[1] / sdk.MEGA)
        lowest, highest = self.settings.get("locked_sm_clock_hertz", (0, sm * sdk.MEGA))
        memory_step = max((step for step in steps if step <= memory), default=steps[0])
        return (lowest / sdk.MEGA, highest / sdk.MEGA), memory_step

    def _current_demand(self) -> Demand:
        work, heat, narrow = self._work(), self.fault("overheat"), self.fault("narrow_pcie")
        slowdown = self.setting("temperature_slowdown_celsius")
        sm_mhz, memory_mhz = self._clocks_mhz(bool(work))
        return Demand(
            work=work,
            cap_watts=self.setting("power_limit_watts"),
            sm_mhz=sm_mhz,
            memory_mhz=memory_mhz,
            throttle_celsius=min(
                slowdown - 1,
                self.setting("temperature_max_operating_celsius"),
                self.setting("temperature_acoustic_celsius"),
                self.setting("memory_temperature_max_celsius") - MEMORY_HOTTER_CELSIUS,
            ),
            forced_celsius=heat.options.get("celsius", slowdown + 1) if heat else None,
            braked=self.fault("power_brake") is not None,
            links_up=self.links_up,
            pcie_lanes=narrow.options["lanes"] if narrow else self.model.pcie_lanes,
        )

    def _load(self, change: Change) -> None:
        if change.until is None:  # those beneath it can never show again
            self._loads = [it for it in self._loads if change.partition not in (None, it.partition)]
        self._loads.append(change)

    def _end_process(self, change: Change) -> None:
        running, pid = self.memory.simulated, change.options["pid"]
        running[:] = [each for each in running if each.options["pid"] != pid]

    def _allocate(self, change: Change) -> None:
        self.memory.allocate(change.partition, change.options["pid"], change.options["bytes"])

    def _end_jobs(self, _: Change) -> None:
        self._loads.clear()
        self.memory.simulated.clear()

    def _xid(self, change: Change) -> None:
        self.xids[change] = len(self.events)
        self._raise_event(EventKind.XID, change.options["code"])

    def _ecc(self, change: Change) -> None:
        for kind in ERROR_KINDS:
            if count := change.options.get(kind):
                self.errors[kind] += count
                self.lifetime_errors[kind] += count
                self._raise_event(EventKind(f"ecc_{kind}"))
        self.repairs += bool(change.options.get("uncorrected"))

    def _clear_ecc(self, change: Change) -> None:
        (self.lifetime_errors if change.options.get("lifetime") else self.errors).clear()

    def _recover(self, _: Change) -> None:
        for ended in (self.faults, self.xids, self.errors):
            ended.clear()

    def _reset(self, change: Change) -> None:
        self._recover(change)
        self._end_jobs(change)
        self.settings.update(self.pending)
        self.pending.clear()

    def _set(self, change: Change) -> None:
        """With no value, the setting goes back to its default."""
        name, value = change.options["name"], change.options.get("value")
        if name in WAIT_FOR_RESET:
            self.pending[name] = choices_of(self.model)[name].default if value is None else value
        elif value is None:
            self.settings.pop(name, None)
        else:
            self.settings[name] = value

    def _bookmark(self, change: Change) -> None:
        self.bookmarks[change.options["name"]] = change.options["position"]


_EFFECTS: Mapping[str, Callable[[Chip, Change], None]] = {
    "load": Chip._load,
    "process": lambda chip, change: chip.memory.simulated.append(change),
    "end_process": Chip._end_process,
    "allocate": Chip._allocate,
    "lose": Chip._end_jobs,
    "xid": Chip._xid,
    "ecc": Chip._ecc,
    "clear_ecc": Chip._clear_ecc,
    "recover": Chip._recover,
    "reset": Chip._reset,
    "set": Chip._set,
    "bookmark": Chip._bookmark,
}
