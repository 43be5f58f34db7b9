"""Makes all the C calls of a sample, and decodes the values that need no further care.

A failed call, a placeholder or a value out of range is left out, for the sampler to explain.
So the native and the Python runner need to agree on the plain case alone.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from gpuhal.model.sample import NOTHING_MISSING, Sample
from gpuhal.sdk.clibrary import PreparedCall
from gpuhal.sdk.values import Value

Runner = Callable[[], Sample]
Finish = Callable[[dict[str, float]], Sample]

# These mirror `struct call`, `struct value` and `enum part` in _native.c.
_MOST_ARGUMENTS = 6
_CALL = struct.Struct(f"3Q{_MOST_ARGUMENTS}Q{_MOST_ARGUMENTS}Q")
_VALUE = struct.Struct("4Qq3d")
_HOW_TO_MAKE_A_SAMPLE = Sample, "_time", "_values", "_missing", NOTHING_MISSING


class Job(NamedTuple):
    """A call, where a failed status is left, and its plain values."""

    call: PreparedCall
    status: ctypes.c_int
    values: Sequence[Value]


def native_module() -> Any:
    """The C extension, or None where it was not built or GPUHAL_NO_NATIVE is set."""
    return None if os.environ.get("GPUHAL_NO_NATIVE") else _import_native()


@functools.cache
def _import_native() -> Any:
    try:
        return import_module("gpuhal.sdk._native")
    except ImportError:
        return None


def make_runner(jobs: Sequence[Job], wanted: int, finish: Finish) -> Runner:
    """The runner leaves a sample to `finish` unless it has all `wanted` values by itself.

    It is for one thread at a time.
    """
    native = native_module() if jobs else None
    return (native and _native_runner(native, jobs, wanted, finish)) or _python_runner(
        jobs, wanted, finish
    )


def _range(value: Value) -> tuple[float, float]:
    if value.spec is None:
        return -sys.float_info.max, sys.float_info.max
    return value.spec.minimum, value.spec.maximum


def _python_runner(jobs: Sequence[Job], wanted: int, finish: Finish) -> Runner:
    plan = [
        (
            call.function,
            call.arguments,
            status,
            [(v.name, v.cell, v.placeholder, v.multiplier, v.divisor, *_range(v)) for v in values],
        )
        for call, status, values in jobs
    ]

    def run() -> Sample:
        found = {}
        for function, arguments, status, values in plan:
            code = function(*arguments)
            if code:
                status.value = code
                continue
            for name, cell, placeholder, multiplier, divisor, low, high in values:
                raw = cell.value
                value = raw / divisor if divisor else raw * multiplier
                if low <= value <= high and raw != placeholder:
                    found[name] = value
        return Sample(time.time(), found) if len(found) == wanted else finish(found)

    return run


def _argument_cell(argument: Any) -> Any:
    """A C integer or pointer that holds the argument, or None if it is of another kind."""
    if argument is None or isinstance(argument, int):
        return ctypes.c_int64(ctypes.c_int(argument or 0).value)
    if isinstance(argument, ctypes._Pointer):
        return argument
    if isinstance(argument, ctypes._SimpleCData):
        # Read at each call, so that a handle can be renewed in place.
        return argument if getattr(argument, "_type_", "") in "iIlLqQPz" else None
    if isinstance(argument, bytes):
        return ctypes.c_char_p(argument)
    pointee = argument if isinstance(argument, ctypes.Array) else getattr(argument, "_obj", None)
    return None if pointee is None else ctypes.cast(argument, ctypes.c_void_p)


def _native_runner(native: Any, jobs: Sequence[Job], wanted: int, finish: Finish) -> Runner | None:
    calls, values, names, keep_alive = [], [], [], []
    for job in jobs:
        cells = [_argument_cell(argument) for argument in job.call.arguments]
        if len(cells) > _MOST_ARGUMENTS or any(cell is None for cell in cells):
            return None
        keep_alive.append((job, cells))
        status, padding = ctypes.addressof(job.status), [0] * (_MOST_ARGUMENTS - len(cells))
        function = ctypes.c_void_p.from_buffer(job.call.function).value
        addresses, sizes = map(ctypes.addressof, cells), map(ctypes.sizeof, cells)
        calls.append(
            _CALL.pack(function, status, len(cells), *addresses, *padding, *sizes, *padding)
        )
        for value in job.values:
            cell = ctypes.addressof(value.cell), ord(value.cell._type_), ctypes.sizeof(value.cell)
            values.append(
                _VALUE.pack(status, *cell, value.multiplier, value.divisor, *_range(value))
            )
            names.append(value.name)
    plan = b"".join(calls), b"".join(values), tuple(names), dict.fromkeys(names), wanted, finish
    runner: Runner = native.runner((*plan, *_HOW_TO_MAKE_A_SAMPLE, keep_alive, None, None))
    return runner


class Shortcut:
    """A native runner that guards itself, since a Python lock is a third of its overhead.

    `read` takes `detour` instead while another thread is inside it, and for good once diverted.
    """

    def __init__(self, runner: Any, detour: Runner) -> None:
        self._flags = bytearray(2)  # busy, diverted
        self.read: Runner = _import_native().runner((*runner.__self__[:-2], self._flags, detour))

    @staticmethod
    def fits(runner: Runner) -> bool:
        return isinstance(runner, BuiltinFunctionType)

    def divert(self, timeout: float) -> bool:
        """Close the shortcut, and wait for a read that is in it. False if one is there still."""
        self._flags[1] = True
        deadline, pause = time.monotonic() + timeout, 1e-5
        while self._flags[0] and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.01))
        return not self._flags[0]
