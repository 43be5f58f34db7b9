"""Which plugins to start. It reads entry points and imports none of them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuhal.host.entry_points import entry_points
from gpuhal.model.errors import InputError, unknown_name


class PluginSpec(NamedTuple):
    """A plugin to start. `problem` says why it cannot be, if that is known already."""

    name: str
    argument: str | None
    named: bool
    target: str = ""
    package: str = ""
    problem: str = ""


def installed() -> dict[str, dict[str, str]]:
    """For each plugin name, its `module[:attribute]` targets and the package of each."""
    found: dict[str, dict[str, str]] = {}
    for name, target, package in entry_points():
        found.setdefault(name, {}).setdefault(target, package)
    return found


def select(names: Sequence[str]) -> list[PluginSpec]:
    """The plugins in `names`, else those in GPUHAL_PLUGINS, else all that are installed."""
    if not names:
        listed = os.environ.get("GPUHAL_PLUGINS", "").split(",")
        names = [name.strip() for name in listed if name.strip()]
    for text in names:
        if not isinstance(text, str) or not text.partition(":")[0]:
            raise InputError(f"a plugin is named as NAME or NAME:ARGUMENT, not as {text!r}")
    available = installed()
    specs = []
    for text in names or sorted(available):
        name, _, argument = text.partition(":")
        spec, targets = PluginSpec(name, argument or None, bool(names)), available.get(name, {})
        if not targets:
            specs.append(spec._replace(problem=str(unknown_name("plugin", name, available))))
        elif len(targets) > 1:
            owners = " and ".join(sorted(targets.values()))
            specs.append(spec._replace(problem=f"{owners} both claim this name: uninstall one"))
        else:
            ((target, package),) = targets.items()
            specs.append(spec._replace(target=target, package=package))
    return list(dict.fromkeys(specs))
