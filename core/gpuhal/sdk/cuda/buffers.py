"""Device memory and page-locked host memory."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Callable
from typing import Any

from gpuhal.model.errors import OutOfMemory
from gpuhal.sdk.cuda.keeper import Keeper, Resource


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} is at least {least}, not {number}")
    return number


def allocation_size(size_bytes: Any) -> int:
    size = whole_number("size_bytes", size_bytes, 1)
    if size > sys.maxsize:  # C would see only its low bits
        raise OutOfMemory(f"{size} bytes are more than an address can reach")
    return size


class Buffer(Resource):
    def __init__(
        self, keeper: Keeper, address: int, size_bytes: int, free: Callable[[int], None]
    ) -> None:
        self._size_bytes = size_bytes
        super().__init__(keeper, "buffer", address, free)

    @property
    def size_bytes(self) -> int:
        return self._size_bytes

    @property
    def address(self) -> int:
        self._handle.check()
        return int(self._handle.value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._size_bytes} bytes>"


class DeviceMemory(Buffer):
    """Simulated memory, or any other that CUDA programs must not be handed."""


class CudaMemory(DeviceMemory):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self._size_bytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "strides": None,
        }


class PinnedMemory(Buffer):
    _device_address: int | None = None

    @property
    def device_address(self) -> int | None:
        self._handle.check()
        return self._device_address

    def view(self) -> memoryview:
        # Every slice and cast of the view, and every array made over it, keeps `memory` alive.
        memory = (ctypes.c_ubyte * self._size_bytes).from_address(self._handle.value)
        user = object()
        self._handle.abandon_with(memory, user)
        self._handle.hold(user)
        return memoryview(memory).cast("B")


def allocate(keeper: Keeper, size_bytes: int) -> DeviceMemory:
    driver = keeper.driver
    kind = CudaMemory if driver.is_cuda else DeviceMemory

    def work() -> DeviceMemory:
        keeper.collect(wait=True)  # what the program has dropped makes room first
        return kind(keeper, driver.allocate(size_bytes), size_bytes, driver.free)

    return keeper.run(work)


def allocate_pinned(
    keeper: Keeper, size_bytes: int, mapped: bool, portable: bool, write_combined: bool
) -> PinnedMemory:
    driver = keeper.driver

    def work() -> PinnedMemory:
        keeper.collect(wait=True)
        address = driver.allocate_pinned(size_bytes, mapped, portable, write_combined)
        try:
            device_address = driver.mapped_address(address) if mapped else None
        except BaseException:
            driver.free_pinned(address)
            raise
        buffer = PinnedMemory(keeper, address, size_bytes, driver.free_pinned)
        buffer._device_address = device_address
        return buffer

    return keeper.run(work)
