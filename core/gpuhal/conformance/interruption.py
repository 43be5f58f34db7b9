"""Holds the signals that end a run back until what the run changed has been put right."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")


class _Interrupted(BaseException):
    pass


class Interruption:
    """A signal ends the `allowed` block. It takes its usual course when the outer block ends."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._allowed = False
        self._handlers = contextlib.ExitStack()

    def __enter__(self) -> Interruption:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _ENDING):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    earlier = signal.signal(number, self._note)
                    self._handlers.callback(signal.signal, number, earlier)
        return self

    def __exit__(self, *exception: object) -> None:
        self._handlers.close()
        if self._signal is not None:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(self._signal)
            raise KeyboardInterrupt from None  # also if the program's own handler returned

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._allowed = True
            if self._signal is not None:
                raise _Interrupted
            yield
        finally:
            self._allowed = False

    def _note(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        if self._allowed:
            self._allowed = False
            raise _Interrupted
