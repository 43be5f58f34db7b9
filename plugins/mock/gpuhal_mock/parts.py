"""The clock, memory and topology of a simulated device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attrs import evolve

from gpuhal import (
    Affinity,
    Board,
    ErrorCounts,
    Link,
    MemoryUsage,
    NotSupported,
    PeerAccess,
    RemappedRows,
    RetiredPages,
    ThrottleReason,
    sdk,
)
from gpuhal_mock.chip import Chip
from gpuhal_mock.physics import sm_steps_mhz

if TYPE_CHECKING:
    from gpuhal_mock.device import SimulatedDevice


class SimulatedClock(sdk.TableClock):
    device: SimulatedDevice

    def current_hertz(self, domain: str) -> int:
        self.device.reach("clock")
        return super().current_hertz(domain)

    def max_hertz(self, domain: str) -> int:
        self.device.reach("clock")
        return super().max_hertz(domain)

    def supported_hertz(self, domain: str) -> tuple[int, ...]:
        model = self.device.reach("clock", "supported_clocks").model
        if domain == "video":
            raise NotSupported("the video clock cannot be set")
        steps = model.memory_mhz if domain == "memory" else sm_steps_mhz(model)
        return tuple(mhz * sdk.MEGA for mhz in steps)

    def throttle_reasons(self) -> frozenset[ThrottleReason]:
        return self.device.call("clock", Chip.throttle_reasons, "throttle_reasons")


class SimulatedMemory(sdk.TableMemory):
    device: SimulatedDevice

    def usage(self) -> MemoryUsage:
        self.device.reach("memory")
        return super().usage()

    def error_counts(self, lifetime: bool = False) -> ErrorCounts:
        model = self.device.reach("memory", "ecc").model
        counts = super().error_counts(lifetime)
        if not (model.has("remapped_rows") or model.has("retired_pages")):
            return counts
        return evolve(
            counts,
            corrected_by_location={"dram": counts.corrected, "sram": 0},
            uncorrected_by_location={"dram": counts.uncorrected, "sram": 0},
        )

    def retired_pages(self) -> RetiredPages:
        def read(chip: Chip) -> RetiredPages:
            return RetiredPages(
                corrected=0,
                uncorrected=chip.repairs,
                pending=chip.repair_is_pending(),
                corrected_addresses=(),
                uncorrected_addresses=tuple(0x1000 + 0x2F1 * n for n in range(chip.repairs)),
            )

        return self.device.call("memory", read, "retired_pages")

    def remapped_rows(self) -> RemappedRows:
        def read(chip: Chip) -> RemappedRows:
            pending = chip.repair_is_pending()
            return RemappedRows(
                corrected=0, uncorrected=chip.repairs, pending=pending, failed=False
            )

        return self.device.call("memory", read, "remapped_rows")


def link_between(a: Chip, b: Chip) -> Link:
    if (a.faults and a.fault("lose")) or (b.faults and b.fault("lose")):
        return Link(direct_links=None if a.model.vendor == b.model.vendor else 0)
    if a.seat.fabric is not None:
        count = min(len(a.links_up), len(b.links_up)) if a.seat.fabric == b.seat.fabric else 0
    else:
        ends = (a.seat.ports[n] for n in a.links_up)
        count = sum(end is not None and end.device == b.seat.index for end in ends)
    return Link(path=a.seat.path_to(b.seat), direct_links=count)


class SimulatedTopology(sdk.SysfsTopology):
    device: SimulatedDevice

    def link(self, peer: Any) -> Link:
        return self.device.call("topology", lambda chip: link_between(chip, peer.chip))

    def peer_access(self, peer: Any) -> frozenset[PeerAccess]:
        link, mine, theirs = self.link(peer), self.device.chip.seat, peer.chip.seat
        if mine.model.vendor != theirs.model.vendor:
            raise NotSupported("no driver knows both devices")
        if not mine.model.has("peer_access"):
            raise NotSupported("this device does not report peer access")
        if mine.slices or theirs.slices or mine.model.name != theirs.model.name:
            return frozenset()
        if link.direct_links:
            return frozenset(PeerAccess)
        reachable = link.path not in ("system", "unknown")
        return frozenset({PeerAccess.READ, PeerAccess.WRITE} if reachable else ())

    def affinity(self) -> Affinity:
        seat = self.device.reach("topology", "affinity").seat
        return Affinity(cpus=seat.cpus, numa_node=seat.numa_node)

    def board(self) -> Board:
        chip = self.device.reach("topology")
        board = chip.seat.board
        return Board(
            id=str(chip.neighbours[board[0]].seat.address),
            multi_chip=len(board) > 1,
            position=board.index(chip.seat.index) if len(board) > 1 else None,
        )
