"""What a cluster's nodes answered, and what follows from it. Nothing here needs Ray."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from attrs import field, frozen

from gpuhal.conformance.report import Report
from gpuhal.host.node_check import BROKEN_STATES
from gpuhal.integrations.ray.differences import Difference, differences
from gpuhal.model.enums import HealthState, TextEnum
from gpuhal.model.errors import unknown_name
from gpuhal.model.snapshot import Snapshot
from gpuhal.scheduling import Placement, Request, Unsatisfiable, place
from gpuhal.scheduling.candidates import with_partitions
from gpuhal.scheduling.request import as_keys

CHECKS = "snapshot", "health", "conformance"

_WORST_FIRST = HealthState.FAILED, HealthState.DEGRADED, HealthState.UNKNOWN, HealthState.OK


class NodeState(TextEnum):
    ANSWERED = "answered"
    DEAD = "dead"
    TIMEOUT = "timeout"
    ERROR = "error"


@frozen(kw_only=True)
class NodeReport:
    """`detail` says why a node did not answer. `ray_gpus` is the count that it started with."""

    name: str
    node_id: str = ""
    state: NodeState = field(default=NodeState.ANSWERED, converter=NodeState)
    detail: str = ""
    ray_gpus: int = 0
    snapshot: Snapshot | None = None
    conformance: Report | None = None

    @property
    def health(self) -> HealthState | None:
        """The worst of the devices', `failed` if some are gone, and None if it never had any."""
        if self.snapshot is None:
            return HealthState.UNKNOWN
        if any(_losses(self)):
            return HealthState.FAILED
        states = (device.health.state for device, _ in with_partitions(self.snapshot))
        return min(states, key=_WORST_FIRST.index, default=None)


def _losses(node: NodeReport) -> Iterator[str]:
    if node.snapshot is None:
        return
    for plugin in node.snapshot.plugins:
        if plugin.state in BROKEN_STATES:
            yield f"plugin {plugin.name} did not start ({plugin.state}): {plugin.detail}"
    listed = sum(len(chip.partitions) or 1 for chip in node.snapshot.devices)
    if listed < node.ray_gpus:
        yield f"Ray hands out {node.ray_gpus} GPUs, and the drivers list {listed}"


def _failed_devices(node: NodeReport) -> Iterator[str]:
    for chip in node.snapshot.devices if node.snapshot else ():
        for device in (chip, *chip.partitions):
            if device.health.state is HealthState.FAILED:
                codes = ", ".join(finding.code for finding in device.health.findings)
                yield f"{device.id} has failed" + (f" ({codes})" if codes else "")


def _rule_failures(node: NodeReport) -> Iterator[str]:
    if node.conformance is None:
        if node.snapshot and node.snapshot.devices:
            yield "the rules were not run"
        return
    yield from node.conformance.problems
    for it in node.conformance.failures:
        yield f"{it.rule} on {it.device or 'the plugin'}: expected {it.expected}, saw {it.seen}"


def _by_name(nodes: Iterable[NodeReport]) -> tuple[NodeReport, ...]:
    ordered = tuple(sorted(nodes, key=lambda node: node.name))
    if len({node.name for node in ordered}) < len(ordered):
        raise ValueError("each node of a fleet needs a name of its own")
    return ordered


@frozen
class Fleet:
    """Made by `gather`, or from saved snapshots."""

    nodes: tuple[NodeReport, ...] = field(converter=_by_name)

    def differences(self) -> tuple[Difference, ...]:
        """The odd ones out: in model, device count, driver, memory, power cap or links."""
        devices = {node.name: node.snapshot.devices for node in self.nodes if node.snapshot}
        return tuple(sorted(differences(devices), key=lambda difference: difference.node))

    def problems(self, check: str = "snapshot") -> dict[str, list[str]]:
        """What is wrong on each node that fails the check: `snapshot`, `health` or `conformance`.

        A node that did not answer fails all three.
        """
        if check not in CHECKS:
            raise unknown_name("check", check, CHECKS)
        odd = self.differences() if check == "snapshot" else ()
        found = {}
        for node in self.nodes:
            lines = [] if node.snapshot else [f"{node.state}: {node.detail}"]
            lines += _losses(node)
            lines += [str(difference) for difference in odd if difference.node == node.name]
            lines += _rule_failures(node) if check == "conformance" else _failed_devices(node)
            if lines:
                found[node.name] = lines
        return found

    def place(self, request: Request, *, busy: Iterable[str] = ()) -> tuple[NodeReport, Placement]:
        """The node whose devices score best for `request`, and those devices. It books nothing.

        Of equals it takes a healthy node that is not odd, and then the one with the fewest free
        devices, which keeps whole nodes for large jobs.
        """
        taken = set(as_keys(busy))
        if not all(isinstance(key, str) for key in taken):
            raise ValueError("busy takes ids: a position or a PCI address could be any node's")
        odd = {difference.node for difference in self.differences()}
        offers: list[tuple[tuple[int, ...], NodeReport, Placement]] = []
        refusals: dict[str, Unsatisfiable] = {}
        for node in self.nodes:
            if node.snapshot is None:
                continue
            here = [each.id for each, _ in with_partitions(node.snapshot) if each.id in taken]
            try:
                placement = place(node.snapshot, request, busy=here)
            except Unsatisfiable as refusal:
                refusals[node.name] = refusal
            else:
                free = sum(device.id not in taken for device in node.snapshot.devices)
                merit = placement.score, node.health is HealthState.OK, node.name not in odd, -free
                offers.append((merit, node, placement))
        if offers:
            return max(offers, key=lambda offer: offer[0])[1:]
        if not refusals:
            raise Unsatisfiable("no node answered", need="count", short_by=request.count or 1)
        name, nearest = min(refusals.items(), key=lambda it: (not it[1].temporary, it[1].short_by))
        raise Unsatisfiable(
            f"no node can take the job; on {name}, {nearest}",
            need=nearest.need,
            short_by=nearest.short_by,
            temporary=nearest.temporary,
        )
