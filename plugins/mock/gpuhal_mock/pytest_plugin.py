"""The `simulate_gpus` fixture. Every pytest run loads this file, so it imports next to nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gpuhal_mock.simulation import Simulation


@pytest.fixture
def simulate_gpus() -> Iterator[Callable[..., Simulation]]:
    """Call it as `gpuhal_mock.Simulation`. Its machines and their hosts close after the test."""
    from gpuhal_mock.simulation import Simulation

    with contextlib.ExitStack() as simulations:

        def simulate(*arguments: Any, **options: Any) -> Simulation:
            return simulations.enter_context(Simulation(*arguments, **options))

        yield simulate
