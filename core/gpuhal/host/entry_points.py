"""The entry points in the group `gpuhal`.

Importing importlib.metadata is a seventh of a whole `gpuhal list`. So where every package is a
plain `.dist-info` folder, as after `pip install`, their files are read directly.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import NamedTuple

GROUP = "gpuhal"


class EntryPoint(NamedTuple):
    name: str
    target: str  # module[:attribute]
    package: str  # its name and version


def entry_points() -> list[EntryPoint]:
    folders = None if "importlib.metadata" in sys.modules else _plain_distributions()
    if folders is None:
        return list(_from_importlib())
    return [entry for folder in folders for entry in _from_folder(folder)]


def _from_importlib() -> Iterator[EntryPoint]:
    from importlib import metadata

    for entry in metadata.entry_points(group=GROUP):
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
        yield EntryPoint(entry.name, entry.value, package)


def _plain_distributions() -> list[str] | None:
    """The folder of each installed package, or None if any is kept in another way."""
    if any(it is not PathFinder and hasattr(it, "find_distributions") for it in sys.meta_path):
        return None
    folders: dict[str, str] = {}
    for place in sys.path:
        try:
            names = os.listdir(place or ".")
        except FileNotFoundError:
            continue
        except OSError:
            return None
        if any(name.lower().endswith(("egg-info", ".egg")) for name in names):
            return None
        for name in names:
            if name.endswith(".dist-info"):
                package = name.partition("-")[0].lower().replace(".", "_")
                folders.setdefault(package, os.path.join(place, name))
    return list(folders.values())


def _lines(folder: str, name: str) -> list[str]:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return [line.strip() for line in file]
    except OSError:
        return []


def _from_folder(folder: str) -> Iterator[EntryPoint]:
    section = None
    for line in _lines(folder, "entry_points.txt"):
        if line.startswith("["):
            section = line.strip("[]")
        elif section == GROUP and "=" in line and not line.startswith("#"):
            name, _, target = line.partition("=")
            headers = dict(
                each.partition(": ")[::2] for each in reversed(_lines(folder, "METADATA"))
            )
            package = f"{headers.get('Name')} {headers.get('Version')}"
            yield EntryPoint(name.strip(), target.strip(), package)
