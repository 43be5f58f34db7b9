"""The host's guard around a plugin's sampler."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from gpuhal.host.lifetime import Gate
from gpuhal.model.enums import Reason
from gpuhal.model.errors import Closed, InvalidReading, as_gpuhal_error
from gpuhal.model.metrics import METRICS, MetricSpec
from gpuhal.model.sample import Missing, Sample
from gpuhal.sdk.sampler import TableSampler
from gpuhal.sdk.values import plausible

_LEFT_OUT = Missing(Reason.DRIVER_ERROR, "the plugin gave neither a value nor a reason")
PATIENCE_SECONDS = 3  # how long closing waits for a call that is under way


def nothing_read(names: Iterable[str], error: BaseException) -> Sample:
    missing = Missing.from_error(as_gpuhal_error(error))
    return Sample(time.time(), {}, dict.fromkeys(names, missing))


def refuse_closed_sampler() -> NoReturn:
    raise Closed("this sampler is closed")


class GuardedSampler:
    """Lets in one thread at a time, checks ranges, and turns any exception into reasons.

    If the plugin's sampler cannot be prepared, as on a lost device, each read tries again.
    """

    def __init__(
        self,
        gate: Gate,
        prepare: Callable[[], Any],
        names: tuple[str, ...],
        catalogue: Mapping[str, MetricSpec],
    ) -> None:
        self._gate = gate
        self._prepare = prepare
        self._names = names
        self._catalogue = catalogue
        self._lock = threading.RLock()
        self._inner: Any = None
        self._read: Callable[[], Sample] | None = None
        self._closed = False

    def read(self) -> Sample:
        if self._gate.shut:
            self._gate.refuse()
        try:
            self._lock.acquire()  # `with` would cost a sixth of all that gpuhal adds to a read
            if not self._closed:
                return (self._read or self._prepared())()
        except Exception as error:
            return nothing_read(self._names, error)
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Ctrl-C came while waiting; an RLock knows that it is not ours
                pass
        refuse_closed_sampler()

    def close(self) -> None:
        if not self._gate.forked:
            self.release(PATIENCE_SECONDS)

    def release(self, timeout_seconds: float) -> bool:
        """Close. False if a read is stuck, whose resources must then be left alone."""
        self._closed = True
        if not self._lock.acquire(timeout=timeout_seconds):
            return False
        try:
            inner, self._inner, self._read = self._inner, None, None
            if inner is not None:
                with contextlib.suppress(Exception):
                    inner.close()
            return True
        finally:
            self._lock.release()

    def __enter__(self) -> GuardedSampler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepared(self) -> Callable[[], Sample]:
        inner = self._inner = self._prepare()
        checks_itself = type(inner) is TableSampler and all(n in METRICS for n in self._names)
        self._read = inner.runner if checks_itself else self._checked_read
        return self._read

    def _checked_read(self) -> Sample:
        sample = self._inner.read()
        values, missing = {}, {}
        for name in self._names:
            if name not in sample:
                why = sample.missing.get(name)
                missing[name] = why if isinstance(why, Missing) else _LEFT_OUT
                continue
            try:
                values[name] = plausible(sample[name], self._catalogue.get(name))
            except InvalidReading as error:
                missing[name] = Missing.from_error(error)
        return Sample(sample.time, values, missing)
