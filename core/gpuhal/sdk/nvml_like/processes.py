"""Process lists, whose rows have had three sizes, not always under different names."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char

from gpuhal.model.errors import GpuHalError, InvalidReading, NotSupported
from gpuhal.sdk.nvml_like.device import NvmlLikeDevice

# Each symbol that gives the list, the best first, with the sizes that its rows are known to have.
ProcessList = Sequence[tuple[str, tuple[int, ...]]]

_ROW_START = struct.Struct("I4xQ")  # the pid and its memory, the same in every version
_LONGEST_ROW = c_char * 32
_NO_MEMORY = 2**64 - 1
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


def read_processes(device: NvmlLikeDevice, versions: ProcessList) -> dict[int, int | None]:
    """Each pid's memory, where the driver knows it."""
    for symbol, row_sizes in versions:
        if device.library.has(symbol):
            rows, count = device.library._listed(symbol, (device.handle,), _LONGEST_ROW, 1)
            return _by_pid(_decode(rows, count, row_sizes, symbol))
    raise NotSupported("the driver's library lacks this call", call=versions[0][0])


def _decode(
    buffer: bytes, count: int, row_sizes: tuple[int, ...], symbol: str
) -> list[tuple[int, int]]:
    for size in row_sizes:
        rows = [_ROW_START.unpack_from(buffer, n * size) for n in range(count)]
        if all(0 < pid < 2**31 and (used < 2**46 or used == _NO_MEMORY) for pid, used in rows):
            return rows
    raise InvalidReading("the process list has impossible entries", call=symbol)


def _by_pid(rows: list[tuple[int, int]]) -> dict[int, int | None]:
    # A process is listed once for each partition that it uses.
    found: dict[int, int | None] = {}
    for pid, used in rows:
        so_far = found.get(pid, 0)
        found[pid] = None if so_far is None or used == _NO_MEMORY else so_far + used
    return found


def process_name(
    pid: int, device_file_prefix: str, read: Callable[[int], str] | None = None
) -> str | None:
    """The program's name, unless the pid may mean another process here than to the driver."""
    try:
        if _is_the_drivers_process(pid, device_file_prefix):
            return (read or _first_argument)(pid) or None
    except (OSError, GpuHalError):
        pass
    return None


def _first_argument(pid: int) -> str:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read(4096).partition(b"\0")[0].decode(errors="replace")


def _is_the_drivers_process(pid: int, device_file_prefix: str) -> bool:
    if os.name != "posix":
        return True
    try:
        with os.scandir(f"/proc/{pid}/fd") as descriptors:
            return any(device_file_prefix in _target(each.path) for each in descriptors)
    except PermissionError:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except FileNotFoundError:  # closed in the meantime
        return ""
