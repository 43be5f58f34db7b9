"""Which profiling (GPM) id gives which metric."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class GpmId(NamedTuple):
    """`unit` is the kind of link or engine that must be there, and `number` which; None is any."""

    id: int
    unit: str | None = None
    number: int | None = None


_ACTIVITY = (
    "graphics_active sm_active sm_occupancy integer_active tensor_active tensor_dfma_active "
    "tensor_hmma_active tensor_dmma_active tensor_imma_active dram_active fp64_active fp32_active "
    "fp16_active"
)
_CACHES = (
    "host_memory_cache_hit host_memory_cache_miss peer_memory_cache_hit peer_memory_cache_miss "
    "dram_cache_hit dram_cache_miss"
)
_COUNTERS = (
    "sm_elapsed_cycles sm_active_cycles tensor_active_cycles tensor_dmma_active_cycles "
    "tensor_hmma_active_cycles tensor_imma_active_cycles tensor_dfma_active_cycles "
    "pcie_transmit_bytes pcie_receive_bytes integer_active_cycles fp64_active_cycles "
    "fp32_active_cycles fp16_active_cycles"
)
_LINK = "receive transmit"
_CHIP_LINK = "transmit receive data_transmit data_receive"
_CONTEXT_SWITCH = "elapsed_cycles active_cycles requests_count per_request_cycles active_ratio"

# The first id; a name's pattern; the words that fill it; the unit; and how many of it have ids.
_RUNS: tuple[tuple[int, str, str, str | None, int], ...] = (
    (1, "{word}_ratio", _ACTIVITY, None, 0),
    (20, "pcie_{word}_bytes_per_second", "transmit receive", None, 0),
    (30, "decoder{n}_{word}_ratio", "active", "decoder", 8),
    (40, "jpeg{n}_{word}_ratio", "active", "jpeg", 8),
    (50, "optical_flow{n}_{word}_ratio", "active", "optical_flow", 2),
    (60, "link_{word}_bytes_per_second", _LINK, "link", 0),
    (62, "link{n}_{word}_bytes_per_second", _LINK, "link", 18),
    (100, "chip_link_{word}_bytes_per_second", _CHIP_LINK, "chip_link", 0),
    (104, "chip_link{n}_{word}_bytes_per_second", _CHIP_LINK, "chip_link", 14),
    (160, "{word}_ratio", _CACHES, None, 0),
    (166, "encoder{n}_{word}_ratio", "active", "encoder", 4),
    (170, "engine{n}_context_switch_{word}", _CONTEXT_SWITCH, "graphics", 8),
    (248, "{word}", _COUNTERS, None, 0),
    (261, "link{n}_{word}_bytes", _LINK, "link", 18),
)


def _ids() -> Iterator[tuple[str, GpmId]]:
    for first, pattern, words, unit, count in _RUNS:
        numbers: list[int | None] = [*range(count)] or [None]
        members = [(n, word) for n in numbers for word in words.split()]
        for id_, (n, word) in enumerate(members, first):
            yield pattern.format(n=n, word=word), GpmId(id_, unit, n)


GPM_IDS = dict(_ids())
