"""The host's guard around a plugin's sampler."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from gpuhal.host.lifetime import Gate, tell_of_forks
from gpuhal.model.enums import Reason
from gpuhal.model.errors import Closed, InvalidReading, as_gpuhal_error
from gpuhal.model.metrics import METRICS, MetricSpec
from gpuhal.model.sample import Missing, Sample
from gpuhal.sdk.runner import Shortcut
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
        self._lock = threading.Lock()
        self._inner: Any = None
        self._read: Callable[[], Sample] | None = None
        self._shortcut: Shortcut | None = None
        self._closed = False

    def prepare(self) -> None:
        """Prepare now, and let `read` go straight to the native runner where it can."""
        with contextlib.suppress(Exception):  # the first read reports it
            read = self._prepared()
            if Shortcut.fits(read):
                self._shortcut = Shortcut(read, self.read)
                self.read = self._shortcut.read  # type: ignore[method-assign]
                tell_of_forks(self)

    def after_fork(self) -> None:
        self._leave_shortcut(0)

    def read(self) -> Sample:
        if self._gate.shut:
            self._gate.refuse()
        if self._shortcut is not None:
            self._leave_shortcut(math.inf)
        with self._lock:
            if self._closed:
                refuse_closed_sampler()
            try:
                return (self._read or self._prepared())()
            except Exception as error:
                return nothing_read(self._names, error)

    def close(self) -> None:
        if not self._gate.forked:
            self.release(PATIENCE_SECONDS)

    def release(self, timeout: float) -> bool:
        """Close. False if a read is stuck, whose resources must then be left alone."""
        self._closed = True
        if not (self._leave_shortcut(timeout) and self._lock.acquire(timeout=timeout)):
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

    def _leave_shortcut(self, timeout: float) -> bool:
        shortcut = self._shortcut
        if shortcut is not None and not shortcut.divert(timeout):
            return False
        self._shortcut = None
        vars(self).pop("read", None)
        return True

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
