"""Runs the real `gpuhal` command on a pseudo-terminal."""

import os
import pty
import select
import subprocess
import termios
import time
from fcntl import ioctl
from struct import pack

from support.command import GPUHAL


class Terminal:
    def __init__(self, *words, columns=80, lines=24, env=None):
        self.ours, self.theirs = pty.openpty()
        self.resize(columns, lines)
        self.first_modes = self.modes()
        self._received = b""
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
        self.process = subprocess.Popen(
            [*GPUHAL, *words],
            stdin=self.theirs,
            stdout=self.theirs,
            stderr=self.theirs,
            env={**inherited, "TERM": "xterm", **(env or {})},
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    @property
    def text(self):
        return self._received.decode(errors="replace").replace("\r\n", "\n")

    def modes(self):
        return termios.tcgetattr(self.theirs)

    def resize(self, columns, lines):
        ioctl(self.ours, termios.TIOCSWINSZ, pack("4H", lines, columns, 0, 0))

    def type(self, keys):
        os.write(self.ours, keys.encode())

    def read_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            self._read(0.05)

    def finish(self):
        self.read_until(lambda: self.process.poll() is not None)
        while self._read(0.05):
            pass
        return self.process.returncode

    def _read(self, seconds):
        ready = select.select([self.ours], [], [], seconds)[0]
        self._received += os.read(self.ours, 1 << 16) if ready else b""
        return bool(ready)
