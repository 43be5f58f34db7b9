"""The runtime as a program sees it. The machinery is imported on first use, not at start-up."""

from __future__ import annotations

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from gpuhal.model.errors import Closed, NoDriver
from gpuhal.model.records import DeviceInfo
from gpuhal.protocols import DeviceBuffer, PinnedBuffer, Stream
from gpuhal.sdk.clibrary import CLibrary
from gpuhal.sdk.cuda.driver import RuntimeDriver

if TYPE_CHECKING:
    from gpuhal.sdk.cuda.keeper import Keeper


class BaseRuntime(ABC):
    """Write `connect`, and the checks and lifetimes follow. The backend must call `close`."""

    def __init__(self) -> None:
        self.__keeper: Keeper | None = None
        self.__closed = False
        self.__pid = os.getpid()
        self.__lock = threading.RLock()  # a signal handler may close it
        self.__open_ranges = 0

    @abstractmethod
    def connect(self) -> RuntimeDriver:
        """Called on first use, and again if it raised."""

    def available(self) -> bool:
        """Whether the device has the `runtime` capability. It must not connect."""
        return True

    def close(self) -> None:
        """Wait for the streams and free everything but pinned memory that a view still shows."""
        if self.__pid == os.getpid():
            with self.__lock:
                self.__closed = True
            if self.__keeper is not None:
                self.__keeper.close()

    def allocate(self, size_bytes: int) -> DeviceBuffer:
        from gpuhal.sdk.cuda import buffers

        size_bytes = buffers.allocation_size(size_bytes)
        return buffers.allocate(self.__connected(), size_bytes)

    def allocate_pinned(
        self,
        size_bytes: int,
        *,
        mapped: bool = False,
        portable: bool = False,
        write_combined: bool = False,
    ) -> PinnedBuffer:
        from gpuhal.sdk.cuda import buffers

        size_bytes = buffers.allocation_size(size_bytes)
        flags = bool(mapped), bool(portable), bool(write_combined)
        return buffers.allocate_pinned(self.__connected(), size_bytes, *flags)

    def copy(
        self,
        destination: Any,
        source: Any,
        size_bytes: int | None = None,
        *,
        destination_offset: int = 0,
        source_offset: int = 0,
        stream: Stream | None = None,
    ) -> None:
        from gpuhal.sdk.cuda.copies import copy

        offsets = destination_offset, source_offset
        copy(self.__connected(), destination, source, size_bytes, *offsets, stream)

    def stream(self) -> Stream:
        from gpuhal.sdk.cuda.streams import WorkQueue

        keeper = self.__connected()
        return keeper.run(lambda: WorkQueue(keeper))

    def synchronize(self) -> None:
        keeper = self.__connected()
        keeper.run(lambda: keeper.driver.synchronize(None))

    def profiler_range(self) -> contextlib.AbstractContextManager[None]:
        return self.__profiler_range(self.__connected())

    @contextlib.contextmanager
    def __profiler_range(self, keeper: Keeper) -> Iterator[None]:
        def count(change: int) -> None:
            with self.__lock:  # ranges nest and overlap; the profiler is only on or off
                was_on = self.__open_ranges > 0
                if not was_on:
                    keeper.driver.profile(True)
                self.__open_ranges += change
                if not self.__open_ranges:
                    keeper.driver.profile(False)

        keeper.run(lambda: count(+1))
        try:
            yield
        finally:
            if not keeper.forked:
                keeper.on_device(lambda: count(-1))  # even if the runtime was closed meanwhile

    def __connected(self) -> Keeper:
        if self.__pid != os.getpid():  # before the lock, which a fork may have copied held
            raise Closed("this runtime was opened before a fork")
        if self.__keeper is None:
            from gpuhal.sdk.cuda.keeper import Keeper

            with self.__lock:
                if self.__closed:
                    raise Closed("this runtime is closed")
                if self.__keeper is None:
                    self.__keeper = Keeper(self.connect())
        self.__keeper.check()
        return self.__keeper


class CudaRuntime(BaseRuntime):
    """The runtime of the device that `info` describes, over the first library that sees it."""

    def __init__(
        self, info: Callable[[], DeviceInfo], libraries: Callable[[], Iterable[str]]
    ) -> None:
        super().__init__()
        self._info = info
        self._libraries = libraries

    def available(self) -> bool:
        return any(os.path.isfile(it) if os.sep in it else _loads(it) for it in self._libraries())

    def connect(self) -> RuntimeDriver:
        from gpuhal.sdk.cuda.cudart import connect

        return connect(self._info(), self._libraries())


def _loads(name: str) -> bool:
    try:
        CLibrary([name], require="cudaMalloc")
    except NoDriver:
        return False
    return True
