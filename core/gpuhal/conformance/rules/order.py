"""The cards against what the lab ordered. A value that cannot be read is not as ordered."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.readings import GIB, read_one
from gpuhal.conformance.rule import Failure, NotRun, expect, rule
from gpuhal.conformance.rules.health import troubles
from gpuhal.protocols import Device

chip_rule = partial(rule, scope="chip")

_MEMORY_SHARE = (0.92, 1.02)  # ECC and firmware take up to 7% of the advertised size


def _ordered(bench: Bench, key: str) -> Any:
    if (value := getattr(bench.options.order, key)) is None:
        raise NotRun(f"needs --expect with {key}")
    return value


def _reading(device: Device, name: str, expected: str) -> float:
    if (value := read_one(device, name)) is None:
        raise Failure(expected, f"{name} cannot be read", "the plugin or the card does not say")
    return value


@rule(
    "EXP-001",
    "There are as many chips as were ordered.",
    cause="a card is missing, unseated, or not passed in to this machine",
    scope="plugin",
)
def count(bench: Bench) -> None:
    ordered, found = _ordered(bench, "count"), len(bench.host.devices)
    expect(found == ordered, f"{ordered} chips", found)


@chip_rule(
    "EXP-002", "The name has the ordered model in it, as whole words.", cause="another model"
)
def model(device: Device, bench: Bench) -> None:
    def words(text: str) -> str:
        return " ".join(["", *re.findall(r"[^\W_]+", text.casefold()), ""])

    ordered, name = _ordered(bench, "model"), device.info.name
    expect(words(ordered) in words(name or "-"), f"the model {ordered}", name or "no name")


@chip_rule(
    "EXP-003",
    "Total memory is from 92% to 102% of the ordered size.",
    cause="another variant of the model",
)
def memory(device: Device, bench: Bench) -> None:
    ordered = _ordered(bench, "memory_gib")
    found = _reading(device, "memory_total_bytes", expected := f"{ordered:g} GiB") / GIB
    low, high = _MEMORY_SHARE
    expect(low * ordered <= found <= high * ordered, expected, f"{found:.1f} GiB")


@chip_rule(
    "EXP-004",
    "The power cap in force is the ordered one, within a watt.",
    cause="a cap left lowered, a power cable that is missing, or another variant of the model",
)
def power_cap(device: Device, bench: Bench) -> None:
    ordered = _ordered(bench, "power_limit_watts")
    found = _reading(device, "power_limit_watts", expected := f"a cap of {ordered:g} W")
    expect(abs(found - ordered) <= 1, expected, f"{found:g} W")


@chip_rule(
    "EXP-005",
    "The PCIe link has the ordered width now, and can reach the ordered generation.",
    cause="a narrow or old slot, a riser, or a card that is badly seated",
    tries=3,
)
def pcie(device: Device, bench: Bench) -> None:
    order = bench.options.order
    stated = {
        "pcie_width_lanes": order.pcie_width_lanes,
        "pcie_max_generation_level": order.pcie_generation,  # an idle card lowers the current one
    }
    if not any(value is not None for value in stated.values()):
        raise NotRun("needs --expect with pcie_width_lanes or pcie_generation")
    for name, ordered in stated.items():
        if ordered is not None:
            found = _reading(device, name, expected := f"{name} of {ordered}")
            expect(found == ordered, expected, found)


@chip_rule(
    "EXP-006",
    "As many direct links are up as were ordered.",
    cause="a link is down, or a bridge or the fabric's manager is missing",
)
def links(device: Device, bench: Bench) -> None:
    ordered = _ordered(bench, "links")
    expected = f"{ordered} direct links that are up"
    name = "links_active_count"
    found = _reading(device, name, expected) if ordered else read_one(device, name) or 0
    expect(found == ordered, expected, found)


@chip_rule(
    "EXP-007",
    "Health is `ok`, where the order asks for it.",
    cause="the card needs the action that `gpuhal health` names",
)
def health(device: Device, bench: Bench) -> None:
    ordered, found = _ordered(bench, "health"), device.health()
    expect(
        found.state == ordered, "health ok", f"{found.state}: {troubles(found) or 'no findings'}"
    )
