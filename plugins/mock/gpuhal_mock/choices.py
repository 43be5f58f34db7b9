"""The values that a model accepts for each of its settings."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from gpuhal import Choices, sdk
from gpuhal_mock.models import Model
from gpuhal_mock.physics import sm_steps_mhz

WAIT_FOR_RESET = frozenset({"ecc_mode", "operation_mode", "driver_model"})
WRITE_ONLY = frozenset({"locked_sm_clock_hertz", "locked_memory_clock_hertz"})


def _switch(default: bool) -> Choices:
    return Choices(values=(False, True), default=default)


def _words(*words: str) -> Choices:
    return Choices(values=words, default=words[0])


def _up_to(default: int, span: int = 25) -> Choices:
    return Choices(minimum=default - span, maximum=default, default=default)


@functools.lru_cache(maxsize=64)
def choices_of(model: Model) -> Mapping[str, Choices]:
    """Every setting, also those that the model lacks: their defaults still rule its behaviour."""
    sm = [mhz * sdk.MEGA for mhz in sm_steps_mhz(model)]
    memory = [mhz * sdk.MEGA for mhz in model.memory_mhz]
    above_slowdown = max(model.shutdown_celsius - model.slowdown_celsius - 1, 0)
    return {
        "power_limit_watts": Choices(
            minimum=model.min_limit_watts, maximum=model.max_limit_watts, default=model.limit_watts
        ),
        "application_clocks_hertz": Choices(
            values=tuple(itertools.product(memory, sm)),
            default=(memory[-1], model.application_sm_mhz * sdk.MEGA),
        ),
        "locked_sm_clock_hertz": Choices(minimum=sm[0], maximum=sm[-1]),
        "locked_memory_clock_hertz": Choices(minimum=memory[0], maximum=memory[-1]),
        "auto_boost": _switch(True),
        "auto_boost_default": _switch(True),
        "compute_mode": _words("default", "exclusive_process", "prohibited"),
        "ecc_mode": _switch(True),
        "persistence_mode": _switch(True),
        "operation_mode": _words("all_on", "compute", "low_dp"),
        "driver_model": _words("wddm", "tcc", "mcdm"),
        "restrict_application_clocks": _switch(True),
        "restrict_auto_boost": _switch(False),
        "temperature_shutdown_celsius": _up_to(model.shutdown_celsius, above_slowdown),
        "temperature_slowdown_celsius": _up_to(model.slowdown_celsius),
        "temperature_max_operating_celsius": _up_to(model.max_operating_celsius),
        "temperature_acoustic_celsius": _up_to(model.max_operating_celsius),
        "memory_temperature_max_celsius": _up_to(model.max_operating_celsius + 8),
    }
