"""What Ray must be told of a node when it starts, since it cannot be told later."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from attrs import field, frozen

from gpuhal.host.host import Host
from gpuhal.integrations._shared import single_vendor, slug
from gpuhal.model.enums import HealthState
from gpuhal.model.frozen import freeze
from gpuhal.model.records import Link
from gpuhal.model.snapshot import DeviceSnapshot
from gpuhal.scheduling import pair_score
from gpuhal.scheduling.visibility import allowed_by

_SLOTS = "CUDA_VISIBLE_DEVICES"  # Ray names its GPU slots after this list's entries
_ACCELERATOR_TYPE = "ray.io/accelerator-type"
_LONGEST_LABEL = 63


@frozen(kw_only=True)
class NodeOptions:
    """`env` holds all of it, for the process that starts the node.

    `devices` has the ids in the order of Ray's slots; `left_out` says why the others are not there.
    """

    devices: tuple[str, ...]
    resources: Mapping[str, float] = field(converter=freeze)
    labels: Mapping[str, str] = field(converter=freeze)
    env: Mapping[str, str] = field(converter=freeze)
    left_out: Mapping[str, str] = field(converter=freeze)


def node_options(host: Host, *, allow: Iterable[int | str] | None = None) -> NodeOptions:
    """Offer Ray the working devices, linked ones adjacent.

    They are chosen from `allow`, or else from those that this process's environment shows.
    """
    if allow is None:
        allowed = set(allowed_by(os.environ, host))
        why_not = "a variable such as CUDA_VISIBLE_DEVICES hides it, or none can name it"
    else:
        allowed, why_not = {host.device(key).info.id for key in allow}, "it is not allowed"
    snapshot = host.snapshot()
    usable, left_out = [], {}
    for chip in snapshot.devices:
        for device in chip.partitions if chip.partitioned else [chip]:
            if failed := [it for it in (chip, device) if it.health.state is HealthState.FAILED]:
                messages = (finding.message for finding in failed[0].health.findings)
                left_out[device.id] = "; ".join(messages) or "it has failed"
            elif allowed.isdisjoint({chip.id, device.id}):
                left_out[device.id] = why_not
            else:
                usable.append(device)
    single_vendor(usable, "Ray")
    ids = _linked_order([device.id for device in usable], snapshot.links)
    labels = dict(_labels(usable))
    resources = {"GPU": len(ids)}
    if _ACCELERATOR_TYPE in labels:
        resources[f"accelerator_type:{labels[_ACCELERATOR_TYPE]}"] = 1
    env = {
        _SLOTS: ",".join(ids),
        **(host.environment(ids) if ids else {}),
        "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
        "RAY_OVERRIDE_LABELS": json.dumps(labels),
    }
    return NodeOptions(devices=ids, resources=resources, labels=labels, env=env, left_out=left_out)


def _linked_order(ids: Sequence[str], links: Iterable[Link]) -> tuple[str, ...]:
    """Ray hands out the lowest free slots: so make the best pairs, then pairs of those, and so on.

    A group that finds no partner goes behind the others, where it shifts none of them.
    """
    scores = {frozenset((link.a, link.b)): pair_score(link) for link in links}

    def attraction(pair: Sequence[tuple[str, ...]]) -> int:
        return sum(scores.get(frozenset(ends), 0) for ends in itertools.product(*pair))

    groups: list[tuple[str, ...]] = [(each,) for each in ids]
    tail: tuple[str, ...] = ()
    while groups:
        single, joined = set(groups), []
        for a, b in sorted(itertools.combinations(groups, 2), key=attraction, reverse=True):
            if a in single and b in single:
                single -= {a, b}
                joined.append(a + b)
        groups, tail = joined, (*itertools.chain(*single), *tail)
    return tail


def _labels(devices: Sequence[DeviceSnapshot]) -> Iterator[tuple[str, str]]:
    """Only what holds for every device, since a task may be given any of them."""
    described = [_describe(device) for device in devices]
    for key, value in described[0].items() if described else ():
        if value and all(each[key] == value for each in described):
            yield key, value[:_LONGEST_LABEL].rstrip("-.")


def _describe(device: DeviceSnapshot) -> dict[str, str]:
    model = slug(device.name or "", "-")
    memory = device.metrics.get("memory_total_bytes")
    # Ray finds NVIDIA's models itself, under short names that programs already use.
    known_to_ray = device.vendor == "nvidia" and not device.simulated
    return {
        "gpuhal/vendor": slug(device.vendor, "-"),
        "gpuhal/model": model,
        "gpuhal/driver": slug(device.driver_version or "", "."),
        "gpuhal/memory-gib": "" if memory is None else str(round(memory / (1 << 30))),
        "gpuhal/simulated": str(device.simulated).lower(),
        _ACCELERATOR_TYPE: "" if known_to_ray else model,
    }
