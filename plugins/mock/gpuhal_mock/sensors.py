"""Reads a simulated device's metrics, all at one moment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuhal import GpuHalError, NoData, sdk
from gpuhal_mock.chip import Chip
from gpuhal_mock.machine import Machine
from gpuhal_mock.rates import Moment, Window, chip_rates, slice_rates
from gpuhal_mock.readings import chip_readings, slice_readings

Results = Mapping[str, float | GpuHalError]


class Sensors(sdk.Group):
    def __init__(self, machine: Machine, chip: Chip, partition: int | None) -> None:
        self._machine, self._chip = machine, chip
        model, links = chip.model, len(chip.seat.ports)
        if partition is None:
            self._readings = chip_readings(model, links, bool(chip.seat.slices))
            self._rates = chip_rates(model, links)
        else:
            self._readings = slice_readings(model, partition)
            self._rates = slice_rates(model, partition)

    @property
    def metrics(self) -> Collection[str]:
        return (*self._readings, *self._rates)

    def open(
        self, names: Sequence[str]
    ) -> contextlib.AbstractContextManager[Callable[[], Results]]:
        readings = [(name, self._readings[name]) for name in names if name in self._readings]
        rates = [(name, self._rates[name]) for name in names if name in self._rates]
        baseline: Moment | None = None

        def read(chip: Chip) -> Results:
            nonlocal baseline
            results: dict[str, float | GpuHalError] = {}
            for name, reading in readings:
                try:
                    results[name] = reading(chip)
                except GpuHalError as error:
                    results[name] = error
            if rates:
                earlier, baseline = baseline, Moment(chip.clock.now, chip.phase)
                if earlier is None or earlier.time == baseline.time:
                    why = "no simulated time has passed" if earlier else "it needs a second sample"
                    results.update((name, NoData(f"no rate yet: {why}")) for name, _ in rates)
                else:
                    window = Window(earlier, baseline)
                    results.update((name, rate(window)) for name, rate in rates)
            return results

        return contextlib.nullcontext(lambda: self._machine.call(self._chip, "metrics", read))
