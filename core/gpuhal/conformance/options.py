"""What a run was asked to do. Every mistake in it is found before a driver is touched."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable, Sequence

from attrs import frozen

from gpuhal.conformance.files import Order, Path, Waiver, read_order, read_waivers
from gpuhal.host.discovery import select
from gpuhal.host.parts import check_timeout
from gpuhal.model.enums import Capability
from gpuhal.model.errors import unknown_name
from gpuhal.model.metrics import METRICS

DEFAULT_TIMEOUT_SECONDS = 15


@frozen(kw_only=True)
class Options:
    plugins: tuple[str, ...]
    isolated: bool
    timeout: float
    active: bool
    load: tuple[str, ...]
    allow_writes: bool
    require: tuple[str, ...]
    order: Order
    waivers: tuple[Waiver, ...]
    rules: tuple[str, ...]
    partial: bool

    def why_not(self, stage: str) -> str:
        """Why the rules of a stage do not run, if they do not."""
        lacking = {
            "active": not self.active and "--active",
            "load": not self.load and "--load",
            "write": not self.allow_writes and "--allow-writes",
        }.get(stage)
        return f"needs {lacking}" if lacking else ""

    def summary(self) -> dict[str, str]:
        """For the reader of a report."""
        return {
            "plugins": ", ".join(self.plugins) or "automatic",
            "mode": "isolated" if self.isolated else "in-process",
            "active": "yes" if self.active else "no",
            "writes": "yes" if self.allow_writes else "no",
            **({"load": shlex.join(self.load)} if self.load else {}),
            **({"required": ", ".join(self.require)} if self.require else {}),
            **({"expected": str(self.order)} if str(self.order) else {}),
            **({"only": ", ".join(self.rules)} if self.partial else {}),
        }


def checked_options(
    *plugins: str,
    isolated: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    active: bool = False,
    load: str | Sequence[str] | None = None,
    allow_writes: bool = False,
    require: Iterable[str] = (),
    expect: Path | None = None,
    waivers: Path | None = None,
    only: Iterable[str] = (),
) -> Options:
    check_timeout(timeout)
    named = [spec for spec in select(plugins) if spec.named]
    chosen = _names(only)
    return Options(
        plugins=tuple(f"{it.name}:{it.argument}" if it.argument else it.name for it in named),
        isolated=isolated,
        timeout=timeout,
        active=active or load is not None,
        load=() if load is None else _command(load),
        allow_writes=allow_writes,
        require=tuple(map(_requirement, _names(require))),
        order=Order() if expect is None else read_order(expect),
        waivers=() if waivers is None else read_waivers(waivers),
        rules=_rules(chosen),
        partial=bool(chosen),
    )


def _names(given: Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    return [name.strip() for text in texts for name in text.split(",")]


def _command(load: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(load) if isinstance(load, str) else [*map(os.fspath, load)]
    except ValueError as error:
        raise ValueError(f"cannot read the load command {load!r}: {error}") from None
    if not words or shutil.which(words[0]) is None:
        raise ValueError(f"the load command {load!r} names no program that can be run")
    return tuple(words)


def _requirement(name: str) -> str:
    known = [*map(str, Capability), *METRICS]
    parts = {capability.partition(".")[0] for capability in Capability}
    plugins_own = "." in name and name.partition(".")[0] not in parts
    if name not in known and not plugins_own:
        raise unknown_name("capability or metric", name, known)
    return name


def _rules(chosen: Sequence[str]) -> tuple[str, ...]:
    from gpuhal.conformance.rules import CHAPTERS, RULES

    wanted = {name.upper() for name in chosen}
    for name in sorted(wanted - RULES.keys() - CHAPTERS.keys()):
        raise unknown_name("rule", name, [*RULES, *CHAPTERS])
    return tuple(id for id in RULES if not wanted or wanted & {id, id.partition("-")[0]})
