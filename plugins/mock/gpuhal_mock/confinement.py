"""The variables that confine a job to simulated or replayed devices."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhal import DeviceInfo, NotSupported

_VARIABLES = {
    "nvidia": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    "iluvatar": ("CUDA_VISIBLE_DEVICES", "IX_VISIBLE_DEVICES"),
    "amd": ("ROCR_VISIBLE_DEVICES",),
}


def confinement(infos: Sequence[DeviceInfo], otherwise: Sequence[str] = ()) -> dict[str, str]:
    """For devices of one vendor. `otherwise` has the variables for one that is not known."""
    if not (variables := _VARIABLES.get(infos[0].vendor, otherwise)):
        raise NotSupported(f"no variable is known that confines a job for {infos[0].vendor!r}")
    return dict.fromkeys(variables, ",".join(map(_name, infos)))


def _name(info: DeviceInfo) -> str:
    # The id that a slice from an XML report has is the older spelling that CUDA takes.
    name = info.uuid or (info.id if info.id.startswith("MIG-") else "")
    if not name:
        raise NotSupported("a job cannot be confined to a device that has no UUID")
    if "," in name or not name.isprintable():  # a comma would let a second device in
        raise NotSupported(f"a variable cannot hold the UUID {name!r}")
    return name
