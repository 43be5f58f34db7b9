"""Streams, their callbacks and their markers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from gpuhal.model.errors import Closed, NoData
from gpuhal.sdk.cuda.keeper import Handle, Keeper, Resource, this_thread


class StreamMarker(Resource):
    def done(self) -> bool:
        keeper, marker = self._keeper, self._handle
        return keeper.run(lambda: keeper.driver.reached(marker.value), marker)

    def synchronize(self) -> None:
        keeper, marker = self._keeper, self._handle
        keeper.run(lambda: keeper.driver.wait(marker.value, None), marker)

    def seconds_since(self, earlier: object) -> float:
        keeper, first, last = self._keeper, _marker_handle(earlier), self._handle
        if first.keeper is not keeper:
            raise ValueError("time is measured between two markers of one device")

        def measure() -> float:
            if not (keeper.driver.reached(first.value) and keeper.driver.reached(last.value)):
                raise NoData("a marker has not been reached yet: synchronize it first")
            return keeper.driver.seconds_between(first.value, last.value)

        return keeper.run(measure, first, last)


def _marker_handle(marker: object) -> Handle:
    if not isinstance(marker, StreamMarker):
        raise TypeError(f"a marker comes from stream.record(); this is a {type(marker).__name__}")
    return marker._handle


class WorkQueue(Resource):
    def __init__(self, keeper: Keeper) -> None:
        self._failures: list[BaseException] = []
        driver = keeper.driver
        super().__init__(keeper, "stream", driver.create_stream(), driver.destroy_stream)

    def synchronize(self) -> None:
        self._wait()
        self._raise_failure()

    def call(self, callback: Callable[[], object]) -> None:
        if not callable(callback):
            raise TypeError(f"a callback must be callable, and {callback!r} is not")
        keeper, stream, failures = self._keeper, self._handle, self._failures

        def guarded() -> None:
            this_thread.busy = True
            try:
                callback()
            except BaseException as error:
                if not failures:  # later ones are most often its consequences
                    failures.append(error)
            finally:
                this_thread.busy = False

        keeper.queue(lambda: keeper.driver.call(stream.value, guarded), stream)

    def record(self) -> StreamMarker:
        keeper, stream, driver = self._keeper, self._handle, self._keeper.driver

        def record() -> StreamMarker:
            marker = driver.record(stream.value)
            return StreamMarker(keeper, "marker", marker, driver.destroy_marker)

        return keeper.run(record, stream)

    def wait(self, marker: object) -> None:
        keeper, stream, awaited = self._keeper, self._handle, _marker_handle(marker)
        if awaited.keeper.driver.address_space != keeper.driver.address_space:
            raise ValueError("the marker belongs to another vendor's runtime")
        keeper.queue(lambda: keeper.driver.wait(awaited.value, stream.value), stream, awaited)

    def close(self) -> None:
        """Wait for the work, so that neither it nor a callback's exception is lost."""
        can_wait = not (this_thread.busy or self._keeper.forked)
        try:
            if can_wait:
                with suppress(Closed):
                    self._wait()
        finally:
            super().close()
        if can_wait:
            self._raise_failure()

    def _wait(self) -> None:
        keeper, stream = self._keeper, self._handle
        keeper.run(lambda: keeper.driver.synchronize(stream.value), stream)

    def _raise_failure(self) -> None:
        try:
            failure = self._failures.pop()
        except IndexError:
            return
        raise failure
