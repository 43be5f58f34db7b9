"""Opens the host that the command line describes."""

from __future__ import annotations

import argparse
import threading
from collections.abc import Sequence

from gpuhal.host.host import Host
from gpuhal.host.opening import open_host
from gpuhal.protocols import Device


def open_from(
    arguments: argparse.Namespace, *, writable: bool = False, strict: bool = True
) -> Host:
    return open_host(
        arguments.plugins,
        timeout=None if arguments.in_process else arguments.timeout,
        writable=writable,
        fork=threading.active_count() == 1,
        strict=strict,
    )


def chosen_devices(host: Host, keys: Sequence[str]) -> list[Device]:
    """The devices named by position, id, prefix or PCI address; with no keys, all of them."""
    found = [host.device(int(key) if key.isdecimal() else key) for key in keys]
    return list(dict.fromkeys(found or host.devices))
