from __future__ import annotations

import os

from gpuhal import NoDriver
from gpuhal.sdk.nvml_like import NvmlLikeBackend, NvmlLikeLibrary
from gpuhal_nvml.binding import Binding
from gpuhal_nvml.chip import NvidiaChip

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
    return NvmlLikeBackend(
        library,
        lambda index: NvidiaChip(library, index, binding),
        module="nvidia",
        variables=("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
        detail=f"pynvml is {binding.path or 'not installed'}",
        versions={"nvidia-ml-py": binding.version} if binding.version else {},
    )
