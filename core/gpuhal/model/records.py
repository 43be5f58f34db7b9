"""The plain records that devices give. `None` in a field means that it could not be read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from attrs import field, frozen

from gpuhal.model.enums import EventKind, LinkPath, PluginState
from gpuhal.model.frozen import Record, freeze
from gpuhal.model.pci import PciAddress, optional_address


def _cpu_set(cpus: Iterable[int]) -> frozenset[int]:
    return frozenset(cpus)


@frozen(kw_only=True, eq=False, repr=False)
class DeviceInfo(Record):
    """Who a device is. The host fills in `id`, `vendor`, `plugin`, `index` and `parent_id`."""

    id: str = ""
    uuid: str | None = None
    name: str | None = None
    vendor: str = ""
    plugin: str = ""
    index: int = 0
    pci_address: PciAddress | None = field(default=None, converter=optional_address)
    simulated: bool = False
    serial: str | None = None
    driver_version: str | None = None
    device_file: str | None = None
    parent_id: str | None = None
    partition_profile: str | None = None


@frozen(eq=False, repr=False)
class PluginStatus(Record):
    """How a plugin's start ended. `versions` names the driver, libraries and package in use."""

    name: str
    state: PluginState
    detail: str = ""
    versions: Mapping[str, str] = field(factory=dict, converter=freeze)


@frozen(kw_only=True, eq=False, repr=False)
class MemoryUsage(Record):
    """Used memory leaves out what the driver reserves. Shared memory is the host's own RAM."""

    total_bytes: int
    used_bytes: int
    free_bytes: int
    reserved_bytes: int | None = None
    shared: bool = False


@frozen(kw_only=True, eq=False, repr=False)
class ErrorCounts(Record):
    """ECC errors, in all and for each kind of memory (`dram`, `l2_cache`…) that keeps a count."""

    corrected: int
    uncorrected: int
    corrected_by_location: Mapping[str, int] = field(factory=dict, converter=freeze)
    uncorrected_by_location: Mapping[str, int] = field(factory=dict, converter=freeze)


@frozen(kw_only=True, eq=False, repr=False)
class RetiredPages(Record):
    """Pages taken out of use, by the kind of error. `pending` ones wait for a reset."""

    corrected: int
    uncorrected: int
    pending: bool | None = None
    corrected_addresses: tuple[int, ...] | None = None
    uncorrected_addresses: tuple[int, ...] | None = None


@frozen(kw_only=True, eq=False, repr=False)
class RemappedRows(Record):
    corrected: int
    uncorrected: int
    pending: bool
    failed: bool


@frozen(eq=False, repr=False)
class Process(Record):
    """The pid is the driver's, so in a container it may be the host's: never signal it."""

    pid: int
    memory_bytes: int | None = None
    name: str | None = field(default=None, kw_only=True)
    kind: str | None = field(default=None, kw_only=True)  # compute, graphics or both


@frozen(kw_only=True, eq=False, repr=False)
class Affinity(Record):
    """The CPUs and the NUMA node nearest to a device."""

    cpus: frozenset[int] = field(converter=_cpu_set)
    numa_node: int | None = None


@frozen(kw_only=True, eq=False, repr=False)
class Board(Record):
    """The card that a chip sits on. Chips of one card share the `id`."""

    id: str
    multi_chip: bool | None = None
    position: int | None = None


@frozen(kw_only=True, eq=False, repr=False)
class Link(Record):
    """How two devices are joined. The host fills in their ids, `a` and `b`."""

    a: str = ""
    b: str = ""
    path: LinkPath = LinkPath.UNKNOWN
    direct_links: int | None = None


@frozen(kw_only=True, eq=False, repr=False)
class Event(Record):
    """Something that a driver reported. `code` is an Xid's number; the host fills in `device`."""

    kind: EventKind
    time: float
    code: int | None = None
    device: str = ""
