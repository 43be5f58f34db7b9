"""Iluvatar GPUs, through IXML. `ixml:PATH` loads that library and no other.

It has been tested against a stand-in library only, never on a card.
"""

from __future__ import annotations

from gpuhal import Backend
from gpuhal.sdk import PluginInfo, hookimpl

__all__ = ["gpuhal_describe", "gpuhal_open"]


@hookimpl
def gpuhal_describe() -> PluginInfo:
    return PluginInfo(vendor="iluvatar", api=(1, 0))


@hookimpl
def gpuhal_open(argument: str | None) -> Backend:
    from gpuhal_ixml.backend import open_backend

    return open_backend(argument)
