"""NVIDIA GPUs, through NVML. `nvml:PATH` loads that library and no other."""

from __future__ import annotations

from gpuhal import Backend
from gpuhal.sdk import PluginInfo, hookimpl

__all__ = ["gpuhal_describe", "gpuhal_open"]


@hookimpl
def gpuhal_describe() -> PluginInfo:
    return PluginInfo(vendor="nvidia", api=(1, 0))


@hookimpl
def gpuhal_open(argument: str | None) -> Backend:
    from gpuhal_nvml.backend import open_backend

    return open_backend(argument)
