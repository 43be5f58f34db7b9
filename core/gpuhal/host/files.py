"""Writes a file so that a reader sees the old text or the new, and never a part."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

_MOST_LINKS = 40


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file, or the one that a symlink names, keeping its permissions and owner.

    What cannot be replaced, such as a pipe or /dev/stdout, is written to. An OSError names `path`.
    """
    data = text.encode()
    try:
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        descriptor = _own_descriptor(Path(path)) if old else None
        if descriptor is not None or (old and not stat.S_ISREG(old.st_mode)):
            with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
                stream.write(data)
            return
        if not os.path.basename(path):
            os.stat(path)  # raises: "new/" names a folder, and there is none
        if old:
            os.close(os.open(path, os.O_WRONLY))  # a rename would get past a read-only file
        _replace(Path(os.path.realpath(path)), data, old)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _own_descriptor(path: Path) -> int | None:
    """The descriptor that a path such as /dev/stdout names. Reopening it would lose its offset."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(path.parent)
        if folder == os.path.realpath("/dev/fd") and path.name.isdecimal():
            return int(path.name)
        if not path.is_symlink():
            break
        path = Path(folder, os.readlink(path))
    return None


def _replace(target: Path, data: bytes, old: os.stat_result | None) -> None:
    draft = target.with_name(f".gpuhal-{os.urandom(8).hex()}.tmp")
    mode = stat.S_IMODE(old.st_mode) if old else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old and hasattr(os, "fchown"):
                for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    with contextlib.suppress(OSError):  # only root may give a file away
                        os.fchown(file.fileno(), owner, group)
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
