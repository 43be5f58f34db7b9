"""Finds the metrics that the command line names."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gpuhal.host.host import Host
from gpuhal.model.enums import MetricKind
from gpuhal.model.errors import unknown_name


def chosen_metrics(host: Host, words: Iterable[str], *, by_part: bool = False) -> tuple[str, ...]:
    """Names or shell patterns, perhaps joined by commas. With `by_part`, a part of a name too."""
    found: list[str] = []
    for word in (word.strip() for joined in words for word in joined.split(",")):
        matches = [name for name in host.metric_catalogue if fnmatchcase(name, word)]
        if by_part and not matches:
            matches = [name for name in host.metric_catalogue if word in name]
        if not matches:
            raise unknown_name("metric", word, host.metric_catalogue)
        found += matches
    return tuple(dict.fromkeys(found))


def has_rates(host: Host, names: Iterable[str]) -> bool:
    return any(host.metric_catalogue[name].kind == MetricKind.RATE for name in names)
