"""Pickled messages over a socket pair between a host and its own worker."""

from __future__ import annotations

import pickle
import select
import socket
import struct
import time
from typing import Any

# A worker's messages are (kind, index of the request, value).
BEGUN, ANSWERED = "begun", "answered"

_LENGTH = struct.Struct("Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Wire:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.setblocking(False)
        self._received = bytearray()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connected, select.POLLIN)
        self._writable.register(connected, select.POLLOUT)

    def send(self, message: object, deadline: float | None = None) -> None:
        """Raises TimeoutError at the deadline, and EOFError if the other end has gone."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        unsent = memoryview(_LENGTH.pack(len(body)) + body)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, _NO_SIGPIPE) :]
            except BlockingIOError:
                _wait(self._writable, deadline)
            except OSError:
                raise EOFError from None

    def receive(self, deadline: float | None = None) -> Any:
        """Raises as `send` does. After a timeout it can be called again, and loses nothing."""
        received = self._received
        while True:
            if len(received) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
                if len(received) >= end:
                    body = received[_LENGTH.size : end]
                    del received[:end]
                    return pickle.loads(body)
            _wait(self._readable, deadline)
            try:
                chunk = self._socket.recv(1 << 16)
            except BlockingIOError:
                continue
            except OSError:
                chunk = b""
            if not chunk:
                raise EOFError
            received += chunk

    def close(self) -> None:
        self._socket.close()


def _wait(poll: select.poll, deadline: float | None) -> None:
    left = None if deadline is None else min(max(deadline - time.monotonic(), 0) * 1000, 2**31 - 1)
    if not poll.poll(left):
        raise TimeoutError
