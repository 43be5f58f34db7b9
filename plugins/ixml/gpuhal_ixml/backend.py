from __future__ import annotations

import os
from functools import partial

from gpuhal import NoDriver
from gpuhal.sdk.nvml_like import NvmlLikeBackend, NvmlLikeLibrary
from gpuhal_ixml.chip import IluvatarChip

_OWN_SYMBOLS = ("ixmlDeviceGetBoardPosition", "ixmlDeviceGetHealth", "ixmlDeviceGetEccErros")


def _usual_places() -> list[str]:
    # The bare name comes last: libupnp's XML parser has it too.
    home = os.environ.get("COREX_HOME") or "/usr/local/corex"
    return [f"{home}/lib64/libixml.so", f"{home}/lib/libixml.so", "libixml.so"]


def open_backend(path: str | None) -> NvmlLikeBackend:
    try:
        library = NvmlLikeLibrary([path] if path else _usual_places())
    except NoDriver as error:
        advice = "install Iluvatar CoreX, set COREX_HOME, or name its library as ixml:PATH"
        raise NoDriver(f"{error}; {advice}") from None
    if not library.has(_OWN_SYMBOLS):  # NVIDIA's has the same symbols, in other units
        raise NoDriver(f"{library.path} has no ixml call; NVIDIA's library opens as nvml:PATH")
    return NvmlLikeBackend(
        library,
        partial(IluvatarChip, library),
        module="iluvatar",
        variables=("CUDA_VISIBLE_DEVICES", "IX_VISIBLE_DEVICES"),
    )
