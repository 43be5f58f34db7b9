"""A file's text, however it was saved."""

from __future__ import annotations

import os
import re
import stat

from gpuhal import InputError
from gpuhal.sdk import decode_saved
from gpuhal_mock.replay.recording import MOST_BYTES

_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_LINE_ENDS = re.compile(r"\r\r?\n?")


def read_text(path: str) -> str:
    """The text with plain line ends, and without byte-order marks and colour codes."""
    text = decode_saved(_read(path)).rstrip("\0\x1a")
    if "\0" in text:
        raise InputError("it is not a text file")
    text = _LINE_ENDS.sub("\n", _TERMINAL_CODES.sub("", text))
    if not text.strip():
        raise InputError("the file is empty")
    return text


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _read(path: str) -> bytes:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise InputError("it is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):  # a restarted worker must be able to read it again
            raise InputError("it is a pipe or a device: save its content to a file first")
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    if len(data) > MOST_BYTES:
        raise InputError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    if data.startswith(_ARCHIVES):
        raise InputError("it is compressed: unpack it first")
    return data
