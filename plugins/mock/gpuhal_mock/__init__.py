"""The simulator: machines from short TOML profiles, or replayed from recordings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuhal import Backend, sdk

if TYPE_CHECKING:
    from gpuhal_mock.simulation import Simulation

__all__ = ["PROFILES", "Simulation"]

PROFILES = (
    "a100-mig",
    "dgx-h100",
    "dgx1-v100",
    "iluvatar-bi150",
    "laptop",
    "mixed",
    "pcie-l40s",
)


@sdk.hookimpl
def gpuhal_describe() -> sdk.PluginInfo:
    return sdk.PluginInfo(vendor="mock", api=(1, 0), automatic=False)


@sdk.hookimpl
def gpuhal_open(argument: str | None) -> Backend:
    from gpuhal_mock.backend import open_backend

    return open_backend(argument or "mixed")


if not TYPE_CHECKING:
    # Every command imports this package to learn that it is not automatic, so the rest waits.
    def __getattr__(name):
        if name != "Simulation":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpuhal_mock.simulation import Simulation

        return Simulation
