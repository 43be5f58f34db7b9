"""Deliberate faults for the plugin in support/sound.py, each with the rule that must catch it.

A fault is a function that spoils the first card. `words` must appear in the failure.
"""

import ctypes
import os
import random
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import gpuhal
from gpuhal import sdk
from support.sound import GIB, MIB, Slice, address


class Fault(NamedTuple):
    rule: str
    name: str
    words: str


FAULTS, VARIANTS = [], {"sound": lambda card: None}
_process = {"opened": 0, "running": False, "kept": []}  # as a driver's state, one for the process


def variant(spoil):
    VARIANTS[spoil.__name__] = spoil
    return spoil


def caught_by(rule, words):
    def register(spoil):
        FAULTS.append(Fault(rule, spoil.__name__, words))
        return variant(spoil)

    return register


def reads(rule, name, words, **values):
    """A fault that is only some metrics' values."""
    FAULTS.append(Fault(rule, name, words))
    VARIANTS[name] = lambda card: card.values.update(values)


def gives(rule, name, words, path, result):
    """A fault that is only one call's result, or the exception that it raises."""

    def answer(*arguments):
        if isinstance(result, Exception):
            raise result
        return result

    def spoil(card):
        part, _, method = path.rpartition(".")
        setattr(getattr(card, part) if part else card, method, answer)

    FAULTS.append(Fault(rule, name, words))
    VARIANTS[name] = spoil


def declare(card, add=(), remove=()):
    declared = (card.capabilities | set(add)) - set(remove)
    card.__class__ = type("Card", (type(card),), {"capabilities": declared})


# Plugin and lifetime

IMPORTS_A_DRIVER = """
import contextlib, ctypes
from support.sound import gpuhal_describe, gpuhal_open
with contextlib.suppress(OSError):
    ctypes.CDLL("libacme-driver.so.1")
"""
CHOKES_ON_ITS_ARGUMENT = """
from gpuhal import sdk
from support import sound
from support.sound import gpuhal_describe

@sdk.hookimpl
def gpuhal_open(argument):
    return sound.gpuhal_open({"0": "sound"}[argument or "0"])
"""
OWN_PLUGINS = {"eager": IMPORTS_A_DRIVER, "choking": CHOKES_ON_ITS_ARGUMENT}
FAULTS += [Fault("PLG-001", "eager", "libacme-driver"), Fault("PLG-003", "choking", "KeyError")]


@caught_by("PLG-002", "no_devices")
def no_devices(card):
    card.backend.devices = tuple


@caught_by("LIF-001", "already initialised")
def opens_once(card):
    _process["opened"] += 1
    if _process["opened"] > 1:
        raise RuntimeError("already initialised")


@caught_by("LIF-002", "ZeroDivisionError")
def close_raises(card):
    card.backend.close = lambda: 1 / 0


@caught_by("LIF-003", "after the second has closed")
def close_stops_everyone(card):
    _process["running"] = True
    card.backend.close = lambda: _process.update(running=False)
    card.values["power_watts"] = lambda: 70 / _process["running"]


@caught_by("LIF-004", "memory_total_bytes")
def shared_buffer(card):
    buffer = []

    def total():
        buffer.append(40 * GIB)
        time.sleep(0.002)
        result = sum(buffer)
        buffer.clear()
        return result

    card.values["memory_total_bytes"] = total


@caught_by("LIF-005", "descriptors")
def leaks_a_descriptor(card):
    os.open(os.devnull, os.O_RDONLY)


@caught_by("LIF-006", "threads")
def leaks_a_thread(card):
    threading.Thread(target=time.sleep, args=(600,)).start()


# Contract and capabilities

gives("API-001", "usage_as_a_dict", "wrong result", "memory.usage", {"total_bytes": 1})
gives("API-001", "untranslated_error", "KeyError", "topology.peer_access", KeyError(3))
gives("API-002", "answers_any_detail", "no_such_detail", "details", gpuhal.Details({"brand": "A"}))
reads("API-003", "not_a_number", "power_watts", power_watts=float("nan"))


@caught_by("API-004", "N/A")
def placeholder_detail(card):
    card.known["vbios_version"] = "N/A"


@caught_by("API-004", "JSON")
def bytes_in_a_detail(card):
    card.known["vbios_version"] = b"96.00"


@caught_by("CAP-001", "memory.remapped_rows")
def declares_too_much(card):
    declare(card, add=["memory.remapped_rows"])


@caught_by("CAP-002", "processes")
def declares_too_little(card):
    declare(card, remove=["processes"])


@caught_by("CAP-003", "none")
def reads_nothing(card):
    card.values.clear()


gives("CAP-004", "lacks_processes", "no processes", "processes", gpuhal.NotSupported())
reads("CAP-004", "lacks_energy", "no energy_joules", energy_joules=None)


@caught_by("CAP-005", "fan_speed_ratio")
def lists_too_many(card):
    names = card.metrics.supported() | {"fan_speed_ratio"}
    card.metrics.supported = lambda: names


@caught_by("CAP-005", "still no_data")
def rate_never_ready(card):
    def never(_):
        raise gpuhal.NoData

    rows = [*card.rows(), sdk.Row(int, {"dram_active_ratio": never})]
    card.metrics = sdk.ReadTable(lambda: rows)


@caught_by("CAP-006", "power_watts = 70")
def lists_too_few(card):
    names = card.metrics.supported() - {"power_watts"}
    card.metrics.supported = lambda: names


# Identity and partitions


@caught_by("IDN-001", "Acme\\x00")
def unterminated_name(card):
    card.identity["name"] = "Acme\0\0\0"


@caught_by("IDN-001", "neither")
def anonymous(card):
    card.identity.update(uuid=None, pci_address=None)


@caught_by("IDN-002", "uuid")
def repeated_uuid(card):
    card.peer.identity["uuid"] = card.identity["uuid"]


@caught_by("IDN-002", "pci_address")
def repeated_address(card):
    card.peer.identity["pci_address"] = card.identity["pci_address"]


@caught_by("IDN-003", "again")
def random_uuid(card):
    card.identity["uuid"] += str(uuid.uuid4())


gives("IDN-004", "confines_to_all", "of its own", "backend.environment", {"ACME_DEVICES": "all"})


@caught_by("PAR-001", "different UUID")
def slices_share_a_uuid(card):
    card.slices = [Slice("slice"), Slice("slice")]


@caught_by("PAR-002", "81,920 MiB")
def slices_as_large_as_the_chip(card):
    card.slices = [Slice(name, 40 * GIB) for name in "ab"]


# Metrics

reads("MET-001", "percent_for_ratio", "utilization_ratio read 57", utilization_ratio=57)
reads("MET-001", "percent_for_a_rate", "sm_active_ratio read 50", sm_active_ratio=50)
reads("MET-003", "float_size", "memory_total_bytes", memory_total_bytes=40.0 * GIB)
reads("MET-004", "falling_counter", "energy_joules", energy_joules=lambda: 1e9 - time.monotonic())
reads("MET-006", "occupancy_over_activity", "sm_occupancy_ratio", sm_occupancy_ratio=0.9)


@caught_by("MET-002", "a time near")
def time_since_boot(card):
    card.metrics = sdk.ReadTable(card.rows, clock=time.monotonic)


@caught_by("CAP-005", "acme.queue_count")
def undeclared_metric(card):
    card.values["acme.queue_count"] = 3


@caught_by("MET-005", "dram_active_ratio")
def shared_baseline(card):
    last = [time.monotonic()]

    def rate(_):
        interval, last[0] = time.monotonic() - last[0], time.monotonic()
        if interval < 0.15:
            raise gpuhal.NoData
        return 0.5

    rows = [*card.rows(), sdk.Row(int, {"dram_active_ratio": rate})]
    card.metrics = sdk.ReadTable(lambda: rows)


# Memory and processes

_USAGE = gpuhal.MemoryUsage(total_bytes=40 * GIB, used_bytes=2 * GIB, free_bytes=38 * GIB)
_COUNTS = gpuhal.ErrorCounts(corrected=3, uncorrected=0)
_PAGES = gpuhal.RetiredPages(corrected=2**32 - 1, uncorrected=0)

reads("MEM-001", "kib_for_bytes", "41,943,040", memory_total_bytes=40 * MIB)
reads("MEM-002", "reserve_counted_twice", "add up", memory_used_bytes=2 * GIB)
gives("MEM-003", "two_meanings_of_used", "used_bytes", "memory.usage", _USAGE)
gives("MEM-004", "two_ecc_counts", "ecc_corrected_count", "memory.error_counts", _COUNTS)
gives("MEM-005", "placeholder_pages", "4294967295", "memory.retired_pages", _PAGES)
reads("MEM-006", "window_overfull", "bar1_used_bytes", bar1_used_bytes=GIB)
gives("PRC-001", "shuffled_rows", "pid", "processes", [gpuhal.Process(2**32 - 1, 745)])
gives("PRC-001", "all_ones_memory", "process 7", "processes", [gpuhal.Process(7, 2**64 - 1)])
reads("PRC-002", "used_in_mib", "1,024 bytes in use", memory_used_bytes=1024)

# Clocks, power and heat

reads("CLK-001", "mhz_for_maximum", "1,980 Hz", clock_sm_max_hertz=1980)
reads("CLK-002", "khz_for_current", "1,410,000 Hz", clock_sm_hertz=1_410_000)
reads("CLK-002", "over_the_maximum", "its maximum", clock_sm_hertz=2619 * 10**6)
gives("CLK-003", "falling_steps", "rising", "clock.supported_hertz", (2 * 10**9, 10**9))
gives("CLK-004", "two_clocks", "current_hertz('sm')", "clock.current_hertz", 10**9)
reads("PWR-001", "watts_divided_again", "0.07 W", power_watts=0.07)
reads("PWR-001", "milliwatts_for_watts", "InvalidReading", power_watts=70_000)
reads("PWR-001", "far_over_the_cap", "7,000 W", power_watts=7000)
reads("PWR-002", "cap_over_its_bound", "own bounds", power_limit_watts=900)
reads("PWR-003", "frozen_energy", "5,000.000 J", energy_joules=5000)
reads("PWR-004", "energy_of_two_chips", "70 to 70 W", energy_joules=lambda: 140 * time.monotonic())
reads("PWR-005", "board_below_chip", "30 W", board_power_watts=30)
reads("TMP-001", "zero_for_no_sensor", "0 C", temperature_celsius=0)
reads("TMP-001", "fahrenheit", "shuts down", temperature_celsius=104)
reads("TMP-002", "margin_for_threshold", "-8 C", temperature_slowdown_celsius=-8)

# Topology and sysfs

_FAR = gpuhal.Affinity(cpus={0}, numa_node=0)

gives("TOP-001", "one_way_link", "2 direct", "topology.link", gpuhal.Link(direct_links=2))
reads("TOP-002", "links_that_are_down", "0 to 2 direct links", links_active_count=2)
gives("TOP-003", "board_of_its_own", "same_board", "topology.board", gpuhal.Board(id="other"))
gives("TOP-004", "minus_one", "-1", "topology.affinity", gpuhal.Affinity(cpus={0}, numa_node=-1))
gives("TOP-005", "other_links", "4 direct", "backend.links", [gpuhal.Link(direct_links=1)])
reads("TOP-006", "speed_for_generation", "16", pcie_generation_level=16)
gives("SYS-002", "another_node", "NUMA node 1", "topology.affinity", _FAR)
reads("SYS-003", "maximum_for_current", "at most 8", pcie_width_lanes=16)


@caught_by("SYS-001", "0x421ab0")
def joined_ids(card):
    card.known["pci_device_id"] = 0x0042_1AB0


@caught_by("SYS-001", "the vendor's cards")
def address_of_nothing(card):
    card.identity["pci_address"] = address("address_of_nothing", 9)


# Health and events

_CONTRADICTION = gpuhal.Health("ok", (gpuhal.Finding.standard("row_remap_failed"),))
_EMPTY_EVENT = gpuhal.Event(kind=gpuhal.EventKind.XID, time=0.0)

reads("HLT-001", "uncorrected_errors", "could not be corrected", ecc_uncorrected_count=2)
gives("HLT-002", "ok_despite_findings", "row_remap_failed", "health", _CONTRADICTION)
gives("EVT-002", "empty_events", "with its code", "events.wait", _EMPTY_EVENT)


@caught_by("HLT-003", "2 uncorrected")
def always_healthy(card):
    card.values["ecc_uncorrected_count"] = 2
    card.health = lambda: gpuhal.Health.of([])


@caught_by("EVT-002", "since the Unix epoch")
def one_event_in_milliseconds(card):
    event = gpuhal.Event(kind=gpuhal.EventKind.XID, time=time.time() * 1000, code=13)
    queue = _process.setdefault(card.identity["uuid"], [event])  # whichever host asks first
    card.events.poll = lambda seconds: queue.pop() if queue else None


@caught_by("EVT-001", "a wait of")
def ignores_the_timeout(card):
    card.events.wait = lambda seconds: time.sleep(1.01 if seconds else 0)


# Settings

_STATE = gpuhal.SettingState(700_000)
_GUESS = gpuhal.Choices(minimum=1, maximum=1000)

gives("SET-001", "setting_in_milliwatts", "among its choices", "settings.get", _STATE)
gives("SET-002", "answers_any_setting", "NotSupported", "settings.get", _STATE)
gives("SET-003", "made_up_bounds", "power_limit_min_watts", "settings.choices", _GUESS)
gives("SET-004", "drops_writes", "to read back", "settings.set", None)
gives("SET-005", "reset_does_nothing", "after a reset", "settings.reset", None)


@caught_by("SET-006", "checksum")
def corrupt_firmware(card):
    def validate():
        raise gpuhal.DriverError("bad checksum")

    card.actions["validate_firmware"] = validate


# Runtime and load

reads("RUN-001", "cached_memory", "a rise of 0.0 MiB", memory_used_bytes=GIB)
gives("RUN-002", "cached_processes", "a rise of 0.0 MiB", "processes", [gpuhal.Process(7, MIB)])
gives("RUN-004", "null_mapping", "a device address", "driver.mapped_address", 0)
gives("RUN-006", "milliseconds", "between two markers", "driver.seconds_between", 10_000.0)
gives("RUN-007", "copies_unchecked", "past the end", "runtime.copy", None)
reads("LOD-001", "percent_divided_twice", "at most 0.009", utilization_ratio=0.009)


@caught_by("RUN-003", "1 of")
def drops_the_last_byte(card):
    copy = card.driver.copy
    card.driver.copy = lambda to, source, size, *route: copy(to, source, size - 1, *route)


@caught_by("RUN-005", "the steps")
def callbacks_run_last(card):
    queued = []
    card.driver.call = lambda stream, callback: queued.append(callback)
    card.driver.synchronize = lambda stream: [queued.pop(0)() for _ in list(queued)]


@caught_by("RUN-008", "1.5 GB/s")
def slow_link(card):
    card.driver.bytes_per_second = 1.5e9


@caught_by("RUN-008", "50.0 GB/s")
def faster_than_the_link(card):
    card.driver.bytes_per_second = 50e9


# Cards that are not as ordered

ORDER = """
count = 2
model = "a10"
memory_gib = 40
power_limit_watts = 700
pcie_width_lanes = 8
pcie_generation = 4
links = 4
health = "ok"
"""

reads("EXP-003", "less_memory", "24.0 GiB", memory_total_bytes=24 * GIB)
reads("EXP-003", "unreadable_memory", "cannot be read", memory_total_bytes=None)
reads("EXP-004", "lowered_cap", "500 W", power_limit_watts=500)
reads("EXP-005", "narrow_slot", "pcie_width_lanes", pcie_width_lanes=4)
reads("EXP-005", "old_slot", "generation", pcie_max_generation_level=3)
reads("EXP-006", "link_down", "3", links_active_count=3)
gives("EXP-007", "too_hot", "because of heat", "clock.throttle_reasons", {"hardware_thermal"})


@caught_by("EXP-001", "2 chips")
def card_missing(card):
    card.backend.devices = lambda: [card]


@caught_by("EXP-002", "A100")
def similar_name(card):
    card.identity["name"] = "Acme A100 40GB"


# Not faults of a rule: a card that must pass, and drivers that the supervisor must survive.


@variant
def beside_a_job(card):
    """Memory moves every 5 ms; power swings tenfold and is averaged; energy ticks every 0.1 s."""

    def joules(now):
        periods, phase = divmod(now, 1.3)
        return 70 * now + 680 * (periods * 0.6 + min(phase, 0.6))

    def draw(choices):
        return random.Random(int(time.monotonic() * 200)).choice(choices)

    card.neighbours_bytes = lambda: draw(range(GIB, 30 * GIB, 2 * MIB))
    card.values.update(
        energy_joules=lambda: joules(time.monotonic() // 0.1 * 0.1),
        power_watts=lambda: joules(now := time.monotonic()) - joules(now - 1),
        power_instant_watts=lambda: draw([70, 700, 1100]),
        clock_sm_hertz=lambda: draw([345, 1410, 1980]) * 10**6,
        pcie_generation_level=lambda: draw([1, 4]),
    )


@variant
def hangs_on_details(card):
    card.details = lambda names: ctypes.PyDLL(None).sleep(600)  # with the GIL held


@variant
def crashes_on_details(card):
    card.details = lambda names: ctypes.string_at(0)


@variant
def crashes_on_partitions(card):
    card.partitions = lambda: ctypes.string_at(0)


@variant
def crashes_under_any_name(card):
    random_uuid(card)
    crashes_on_details(card)


@variant
def crashes_on_open(card):
    ctypes.string_at(0)


@variant
def noisy(card):
    print("the driver says hello", flush=True)
    card.identity["name"] = '<script>alert("x")</script>\x1b[31m&\0'


def _after_a_change(card, misbehave):
    write, name = card.write_setting, "power_limit_watts"

    def write_setting(setting, value):
        write(setting, value)
        if setting == name and value != 450:
            misbehave()

    card.write_setting = write_setting


@variant
def stalls_after_a_write(card):
    def stall():
        while not Path(card.folder, "go on").exists():
            time.sleep(0.01)

    _after_a_change(card, stall)


@variant
def crashes_after_a_write(card):
    _after_a_change(card, lambda: ctypes.string_at(0))


@variant
def cannot_go_back(card):
    write = card.write_setting
    card.write_setting = lambda name, value: value == 450 or write(name, value)


@variant
def hides_its_changes(card):
    read = card.read_setting
    card.read_setting = lambda name: 450 if "power" in name else read(name)


@variant
def reads_its_cap_in_milliwatts(card):
    read = card.read_setting
    card.read_setting = lambda name: read(name) * 1000 if "power" in name else read(name)


@variant
def mistypes_a_name(card):
    card.topology.link = lambda peer: peer.numbr


@variant
def always_crashes(card):
    card.values["power_watts"] = lambda: ctypes.string_at(0)
