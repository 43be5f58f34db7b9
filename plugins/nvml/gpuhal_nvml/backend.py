from __future__ import annotations

import os
import threading
from importlib import import_module

from gpuhal import NoDriver
from gpuhal.sdk.nvml_like import NvmlLikeBackend, NvmlLikeChip, NvmlLikeLibrary
from gpuhal_nvml.binding import Binding

_ON_LINUX = (
    "libnvidia-ml.so.1",
    "/usr/local/nvidia/lib64/libnvidia-ml.so.1",  # where Kubernetes hosts mount the driver
    "/usr/lib/wsl/lib/libnvidia-ml.so.1",
)


def open_backend(path: str | None) -> NvmlLikeBackend:
    try:
        library = NvmlLikeLibrary(
            [path] if path else ["nvml.dll"] if os.name == "nt" else _ON_LINUX
        )
    except NoDriver as error:
        advice = "install NVIDIA's driver, or name its library as nvml:PATH"
        raise NoDriver(f"{error}; {advice}") from None
    if library.has("ixmlDeviceGetBoardPosition"):  # the same symbols, in other units
        raise NoDriver(f"{library.path} is Iluvatar's library: open it as ixml:{library.path}")
    binding = Binding(library)

    def chip(index: int) -> NvmlLikeChip:
        from gpuhal_nvml.chip import NvidiaChip

        return NvidiaChip(library, index, binding)

    # Starting the driver leaves the GIL free for longer than the rest takes to import.
    importing = threading.Thread(target=import_module, args=["gpuhal_nvml.chip"])
    importing.start()
    try:
        return NvmlLikeBackend(
            library,
            chip,
            module="nvidia",
            variables=("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
            detail=f"pynvml is {binding.path or 'not installed'}",
            versions={"nvidia-ml-py": binding.version} if binding.version else {},
        )
    finally:
        importing.join()
