"""One running plugin. In-process it is the channel itself; isolated, a worker serves it."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpuhal.host.discovery import PluginSpec
from gpuhal.host.lifetime import Gate
from gpuhal.host.loading import Started, load
from gpuhal.host.requests import Ref, Request
from gpuhal.host.results import checked
from gpuhal.host.sampling import PATIENCE_SECONDS, GuardedSampler
from gpuhal.model.enums import LinkPath
from gpuhal.model.errors import Closed, DeviceLost, GpuHalError, NotSupported, as_gpuhal_error
from gpuhal.model.health import Health
from gpuhal.model.metrics import METRICS
from gpuhal.model.records import DeviceInfo
from gpuhal.model.sample import Sample
from gpuhal.model.snapshot import DeviceSnapshot, identity_fields
from gpuhal.sdk.capabilities import find_member, probe_capabilities
from gpuhal.sdk.device import pairwise_links

_SNAPSHOT_SAMPLERS_KEPT = 4
_FURTHER_READS = {
    "processes": "processes",
    "throttle_reasons": "clock.throttle_reasons",
    "affinity": "topology.affinity",
    "board": "topology.board",
}

# A path and a count of direct links for each pair of ids. Not records, which pickle slowly.
PairLinks = dict[tuple[str, str], tuple[LinkPath, int | None]]


def identity_of(info: DeviceInfo) -> str | None:
    return info.uuid or (str(info.pci_address) if info.pci_address else None)


def partition_key(info: DeviceInfo, position: int) -> str:
    return info.uuid or f"#{position}"


class Session:
    isolated = False
    restarts = 0

    def __init__(self, spec: PluginSpec) -> None:
        self._spec = spec
        self._gate = Gate()
        self._backend: Any = None
        self._devices: tuple[Any, ...] = ()
        self._catalogue = dict(METRICS)
        self._resolved: dict[Ref, Any] = {}
        self._memory_shared: dict[Ref, bool] = {}
        self._partitions: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()  # for the three collections of samplers
        self._samplers: weakref.WeakSet[GuardedSampler] = weakref.WeakSet()
        self._numbered: dict[int, GuardedSampler] = {}
        self._for_snapshots: dict[Ref, dict[tuple[str, ...], GuardedSampler]] = {}
        self._operations: dict[str, Callable[..., Any]] = {
            "identify": lambda ref: self._device(ref).info,
            "capabilities": self._capabilities,
            "partitions": self._list_partitions,
            "runtime": lambda ref: self._member(ref, "runtime"),
            "sample": self._sample,
            "drop_sampler": self._drop_sampler,
            "snapshot": self._snapshot,
            "links": self._links,
            "environment": lambda _, *refs: self._backend.environment([*map(self._device, refs)]),
        }

    def start(self, deadline: float = 0) -> Started:
        started, self._backend, self._devices = load(self._spec)
        self._catalogue |= {spec.name: spec for spec in started.metrics}
        return started

    def call(self, request: Request) -> Any:
        ref, operation, arguments = request
        with self._gate:
            try:
                if operation in self._operations:
                    return checked(operation, self._operations[operation](ref, *arguments))
                assert ref is not None
                values = [self._device(it) if isinstance(it, Ref) else it for it in arguments]
                return checked(operation, self._member(ref, operation)(*values))
            except Exception as cause:
                error = as_gpuhal_error(cause)
                error.device = ref.id if ref else error.device
                raise error from error.__cause__

    def attempt(self, request: Request) -> Any:
        """The result of a call, or its error."""
        try:
            return self.call(request)
        except GpuHalError as error:
            return error

    def call_each(self, requests: Sequence[Request], deadline: float) -> list[Any]:
        return [self.attempt(request) for request in requests]

    def sampler(self, ref: Ref, names: tuple[str, ...]) -> GuardedSampler:
        def prepare() -> Any:
            return self._member(ref, "metrics.sampler")(names)

        with self._gate:
            sampler = GuardedSampler(self._gate, prepare, names, self._catalogue)
            sampler.prepare()
            with self._lock:
                self._samplers.add(sampler)
            return sampler

    def trouble(self, ref: Ref) -> None:
        return None

    def close(self) -> None:
        if not self._gate.close() or self._backend is None:
            return
        quiet = self._gate.drain(PATIENCE_SECONDS)
        with self._lock:
            samplers = list(self._samplers)
        for sampler in samplers:
            quiet &= sampler.release(PATIENCE_SECONDS if quiet else 0)
        if quiet:  # shutting a driver down beneath a call would crash it, so it is left open
            with contextlib.suppress(Exception):
                self._backend.close()

    def _device(self, ref: Ref) -> Any:
        if ref not in self._resolved:
            self._resolved[ref] = self._find(ref)
        if ref.partition is None:
            return self._resolved[ref]
        if ref.partition not in self._partitions.get(ref.position, ()):
            self._list_partitions(ref._replace(partition=None))
        try:
            return self._partitions[ref.position][ref.partition]
        except KeyError:
            raise DeviceLost("this partition no longer exists") from None

    def _find(self, ref: Ref) -> Any:
        # A restarted driver may number its devices anew, as when one has left the bus.
        expected = self._devices[ref.position : ref.position + 1]
        if expected and ref.identity is None:
            return expected[0]
        for device in (*expected, *self._devices) if ref.identity else ():
            with contextlib.suppress(GpuHalError):
                # By either, since a UUID that could not be read at open may be readable now.
                if ref.identity in (device.info.uuid, str(device.info.pci_address)):
                    return device
        raise DeviceLost("the driver no longer lists this device")

    def _member(self, ref: Ref, path: str) -> Any:
        member = find_member(self._device(ref), path)
        if member is None:
            raise NotSupported(f"this device has no {path.partition('.')[0]}")
        return member

    def _capabilities(self, ref: Ref) -> Any:
        device = self._device(ref)
        declared = getattr(device, "capabilities", None)
        return probe_capabilities(device) if declared is None else declared

    def _list_partitions(self, ref: Ref) -> tuple[DeviceInfo, ...]:
        if ref.partition is not None:
            return ()
        try:
            partitions = list(self._member(ref, "partitions")())
        except NotSupported:
            partitions = []
        infos = tuple(checked("identify", each.info) for each in partitions)
        known = self._partitions.get(ref.position, {})
        keys = [partition_key(info, position) for position, info in enumerate(infos)]
        self._partitions[ref.position] = {
            key: known.get(key, each) for key, each in zip(keys, partitions, strict=True)
        }
        with self._lock:
            for key in known.keys() - set(keys):
                self._for_snapshots.pop(ref._replace(partition=key), None)
        return infos

    def _sample(self, ref: Ref, names: tuple[str, ...], number: int) -> Sample:
        sampler = self._numbered.get(number)
        return (sampler or self._numbered.setdefault(number, self.sampler(ref, names))).read()

    def _drop_sampler(self, ref: Ref, number: int) -> None:
        if sampler := self._numbered.pop(number, None):
            sampler.release(0)

    def _snapshot_sampler(self, ref: Ref, names: tuple[str, ...]) -> GuardedSampler:
        """Kept between snapshots, which makes them quick and gives their rates a baseline."""
        sampler = self._for_snapshots.get(ref, {}).get(names) or self.sampler(ref, names)
        with self._lock:
            kept = self._for_snapshots.setdefault(ref, {})
            sampler = kept[names] = kept.pop(names, sampler)
            if len(kept) > _SNAPSHOT_SAMPLERS_KEPT:
                del kept[next(iter(kept))]  # not closed, as a read may be in it: it is collected
        return sampler

    def _snapshot(
        self, ref: Ref, names: tuple[str, ...], whole: bool, info: DeviceInfo | None = None
    ) -> DeviceSnapshot:
        def optional(operation: str, *arguments: object) -> Any:
            result = self.attempt(Request(ref, operation, arguments))
            return None if isinstance(result, GpuHalError) else result

        sample = self._snapshot_sampler(ref, names).read()
        health = self.attempt(Request(ref, "health"))
        if isinstance(health, Closed):
            raise health
        if ref not in self._memory_shared and (usage := optional("memory.usage")):
            self._memory_shared[ref] = usage.shared
        partitions = tuple(
            self._snapshot(ref._replace(partition=partition_key(each, n)), names, whole, each)
            for n, each in enumerate(optional("partitions") or ())
        )
        partitioned = False
        # The mode is slow to ask for, and a chip that reports its own utilization is whole.
        if not (partitions or ref.partition or "utilization_ratio" in sample):
            partitioned = True in (optional("details", ("partition_mode",)) or {}).values()
        return DeviceSnapshot(
            **(identity_fields(info) if info else {}),
            **{field: optional(read) for field, read in _FURTHER_READS.items() if whole},
            metrics={name: sample[name] for name in names if name in sample},
            missing={name: sample.missing[name] for name in names if name not in sample},
            health=Health.from_error(health) if isinstance(health, GpuHalError) else health,
            memory_shared=self._memory_shared.get(ref),
            partitions=partitions,
            partitioned=partitioned,
        )

    def _links(self, _: None, *refs: Ref) -> PairLinks:
        devices = {}
        for ref in refs:
            with contextlib.suppress(GpuHalError):
                devices[ref.id] = self._device(ref)
        links = getattr(self._backend, "links", pairwise_links)(list(devices.values()))
        return {
            pair: (LinkPath(link.path), link.direct_links)
            for pair, link in zip(itertools.combinations(devices, 2), links, strict=True)
        }
