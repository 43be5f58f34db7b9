"""Chooses the best-connected devices for a request. It reads nothing but its arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import overload

from attrs import frozen

from gpuhal.model.enums import HealthState, LinkPath
from gpuhal.model.lookup import DeviceKey
from gpuhal.model.records import Link
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.scheduling.candidates import (
    Candidate,
    candidates_of,
    check_snapshot,
    find,
    ids_here,
    memory_of,
)
from gpuhal.scheduling.request import Request, as_keys
from gpuhal.scheduling.search import Quota, best_group
from gpuhal.scheduling.shortlist import Demand, shortlist

_DIRECT_LINK_SCORE = 100
_PATH_SCORES = {
    LinkPath.SAME_BOARD: 60,
    LinkPath.SINGLE_SWITCH: 50,
    LinkPath.MULTIPLE_SWITCHES: 40,
    LinkPath.HOST_BRIDGE: 30,
    LinkPath.NUMA_NODE: 20,
    LinkPath.SYSTEM: 10,
}
_NOTICEABLE_BYTES = 256 << 20  # idle devices differ by less

_Scores = Mapping[str, Mapping[str, int]]


def pair_score(link: Link) -> int:
    """100 for each direct link, plus 60 to 10 for the PCI path. What is unknown scores 0."""
    return _DIRECT_LINK_SCORE * max(0, link.direct_links or 0) + _PATH_SCORES.get(link.path, 0)


@frozen
class DeviceSequence(Sequence[DeviceSnapshot]):
    devices: tuple[DeviceSnapshot, ...]

    @overload
    def __getitem__(self, index: int) -> DeviceSnapshot: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[DeviceSnapshot]: ...
    def __getitem__(self, index: int | slice) -> DeviceSnapshot | Sequence[DeviceSnapshot]:
        return self.devices[index]

    def __len__(self) -> int:
        return len(self.devices)


@frozen
class Placement(DeviceSequence):
    """The chosen devices, in the order of the request's `needs` or `devices`, else the machine's.

    `score` is the sum of their pair scores; `optimal` says that no group can score more.
    `memory_bytes` has what was asked of each device.
    """

    score: int
    optimal: bool
    memory_bytes: tuple[int, ...]

    def __repr__(self) -> str:
        return (
            f"Placement({[each.id for each in self]}, score={self.score}, optimal={self.optimal})"
        )


def place(
    snapshot: Snapshot,
    request: Request,
    *,
    busy: Iterable[DeviceKey] = (),
    promised: Mapping[str, int] | None = None,
    allow: Iterable[DeviceKey] | None = None,
) -> Placement:
    """The best devices for `request`, or `Unsatisfiable`, which says why there are none.

    `busy` has the devices that are taken. `promised` has those that jobs share, each with
    the bytes that they were promised and have not allocated yet. `allow` limits the choice.
    """
    check_snapshot(snapshot)
    sizes = dict(zip(as_keys(promised or ()), (promised or {}).values(), strict=True))
    if any(size < 0 for size in sizes.values()):
        raise ValueError("promised bytes are 0 or more")
    owed: dict[str, int] = {}
    for key, id_ in ids_here(snapshot, sizes).items():
        owed[id_] = owed.get(id_, 0) + sizes[key]
    candidates = candidates_of(
        snapshot,
        busy=set(ids_here(snapshot, as_keys(busy)).values()),
        promised=owed,
        allowed=None if allow is None else {find(snapshot, key).id for key in as_keys(allow)},
    )
    return choose(snapshot, Demand(snapshot, request), candidates)


def choose(snapshot: Snapshot, demand: Demand, candidates: Sequence[Candidate]) -> Placement:
    families = shortlist(demand, candidates)
    scores: dict[str, dict[str, int]] = {each.device.id: {} for each in candidates}
    for link in snapshot.links:
        if link.a in scores and link.b in scores and link.a != link.b:
            scores[link.a][link.b] = scores[link.b][link.a] = pair_score(link)
    preferences = _preferences(demand, candidates, scores)
    found = [_best_of(family, demand, scores, preferences) for family in families]

    def score(group: Sequence[Candidate]) -> int:
        return sum(scores[a.device.id].get(b.device.id, 0) for a, b in combinations(group, 2))

    best = max(
        (group for group, _ in found),
        key=lambda group: (score(group), sum(preferences[each] for each in group)),
    )
    return Placement(
        tuple(_in_order(best, demand)),
        score(best),
        all(proven for _, proven in found),
        tuple(demand.sizes),
    )


def _preferences(
    demand: Demand, candidates: Sequence[Candidate], scores: _Scores
) -> dict[Candidate, int]:
    """Each candidate's tie-breaks as one number, such that sums compare as the tie-breaks do."""
    free: dict[tuple[str, str], set[str]] = {}
    for each in candidates:
        if each.allowed and not (
            each.failed or each.busy or each.shared or each.device.partitioned
        ):
            free.setdefault(each.family, set()).add(each.device.id)

    def costs(candidate: Candidate) -> tuple[int, ...]:
        device, peers = candidate.device, free.get(candidate.family, set())
        capacity, unused = (size or 0 for size in memory_of(device))
        # Of groups that score the same, the one with the fewest ties to free devices leaves the
        # best-connected remainder.
        ties = sum(scores[device.id].get(peer, 0) for peer in peers) if device.id in peers else 0
        packing = (not candidate.shared, candidate.room_bytes is None, candidate.room_bytes or 0)
        return (
            *(() if demand.request.exclusive else packing),
            ties,
            candidate.chip.health.state != HealthState.OK,
            (capacity - unused) // _NOTICEABLE_BYTES,
            0 if device is candidate.chip else capacity,
        )

    preferences = dict.fromkeys(candidates, 0)
    for column in zip(*map(costs, candidates), strict=True):
        highest = max(column)
        span = (highest - min(column)) * demand.count + 1
        for each, cost in zip(candidates, column, strict=True):
            preferences[each] = preferences[each] * span + highest - cost
    return preferences


def _best_of(
    family: Sequence[Candidate],
    demand: Demand,
    scores: _Scores,
    preferences: Mapping[Candidate, int],
) -> tuple[list[Candidate], bool]:
    named = [each for each in family if each.device.id in demand.named]
    others = [each for each in family if each.device.id not in demand.named]
    ids = [each.device.id for each in others]
    picked, proven = best_group(
        [[row.get(b, 0) for b in ids] for row in map(scores.__getitem__, ids)],
        [sum(scores[a].get(each.device.id, 0) for each in named) for a in ids],
        [preferences[each] for each in others],
        demand.count - len(named),
        _quotas(demand, named, others),
    )
    chosen = {*named, *(others[node] for node in picked)}
    return [each for each in family if each in chosen], proven


def _quotas(
    demand: Demand, named: Sequence[Candidate], others: Sequence[Candidate]
) -> Iterator[Quota]:
    """For each size, as many devices must have it as there are needs of that size or more."""
    included = [demand.room(each) for each in named if each.device.id not in demand.pinned_sizes]
    rooms, wanted = [demand.room(each) for each in others], 0
    for size, times in Counter(demand.loose_sizes).items():
        wanted += times
        large = [node for node, room in enumerate(rooms) if room >= size]
        if len(large) < len(others):
            yield Quota(large, wanted - sum(room >= size for room in included))


def _in_order(group: Sequence[Candidate], demand: Demand) -> Iterator[DeviceSnapshot]:
    by_id = {each.device.id: each for each in group}
    left = [each for each in group if each.device.id not in demand.pinned_sizes]
    served = {n: by_id[pin] for n, pin in enumerate(demand.pins) if pin is not None}
    # Whatever fits a larger need fits the smaller ones too, so the largest choose first.
    for n, size in sorted(enumerate(demand.sizes), key=lambda need: -need[1]):
        if n not in served:
            served[n] = next(each for each in left if demand.room(each) >= size)
            left.remove(served[n])
    return (served[n].device for n in range(demand.count))
