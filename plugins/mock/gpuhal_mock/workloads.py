"""How hard each kind of work drives the parts of a chip, at full load."""

from collections.abc import Mapping

# `watts` is a share of the way from idle to the default cap: over 1, the cap holds clocks down.
# fmt: off
WORKLOADS: Mapping[str, Mapping[str, float]] = {
    "tensor": {
        "watts": 1.12, "graphics": 0.99, "sm": 0.956, "occupancy": 0.141, "dram": 0.244,
        "tensor": 0.928, "tensor_hmma": 0.928, "fp32": 0.02, "fp16": 0.01, "integer": 0.04,
        "pcie": 0.05, "links": 0.3,
    },
    "inference": {
        "watts": 0.8, "graphics": 0.97, "sm": 0.85, "occupancy": 0.3, "dram": 0.7,
        "tensor": 0.4, "tensor_hmma": 0.1, "tensor_imma": 0.3, "fp32": 0.05, "fp16": 0.1,
        "integer": 0.15, "pcie": 0.02, "links": 0.1,
    },
    "scientific": {
        "watts": 0.9, "graphics": 0.99, "sm": 0.95, "occupancy": 0.6, "dram": 0.5,
        "tensor": 0.2, "tensor_dfma": 0.05, "tensor_dmma": 0.15, "fp64": 0.6, "fp32": 0.2,
        "integer": 0.2, "pcie": 0.02, "links": 0.1,
    },
    "copy": {
        "watts": 0.3, "graphics": 0.95, "sm": 0.2, "occupancy": 0.1, "dram": 0.85,
        "integer": 0.05, "pcie": 0.8, "links": 0.8,
    },
    "video": {
        "watts": 0.25, "graphics": 0.3, "sm": 0.15, "occupancy": 0.05, "dram": 0.15,
        "fp32": 0.05, "integer": 0.05, "pcie": 0.1,
        "decoder": 0.8, "encoder": 0.6, "jpeg": 0.4, "optical_flow": 0.2,
    },
}
# fmt: on
