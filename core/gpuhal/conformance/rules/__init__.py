"""Every rule, a module to a chapter or two. An id is permanent: never reuse or renumber one."""

from collections.abc import Mapping

from gpuhal.conformance.rule import DEFINED, Rule
from gpuhal.conformance.rules import (  # noqa: F401  (importing a chapter defines its rules)
    capabilities,
    clocks,
    contract,
    health,
    identity,
    lifetime,
    load,
    memory,
    metrics,
    order,
    plugin,
    power,
    runtime,
    settings,
    sysfs,
    topology,
)

CHAPTERS = {
    "PLG": "Plugin",
    "API": "Contract",
    "LIF": "Lifetime",
    "CAP": "Capabilities",
    "IDN": "Identity",
    "PAR": "Partitions",
    "MET": "Metrics",
    "MEM": "Memory",
    "PRC": "Processes",
    "CLK": "Clocks",
    "PWR": "Power and energy",
    "TMP": "Temperature",
    "TOP": "Topology",
    "SYS": "Agreement with sysfs",
    "HLT": "Health",
    "EVT": "Events",
    "SET": "Settings",
    "RUN": "Runtime",
    "LOD": "Under load",
    "EXP": "What was ordered",
}

RULES: Mapping[str, Rule] = {
    id: DEFINED[id] for id in sorted(DEFINED, key=lambda id: (list(CHAPTERS).index(id[:3]), id))
}
