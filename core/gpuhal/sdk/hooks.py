"""The two hooks that a plugin implements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import pluggy
from attrs import field, frozen

from gpuhal.model.frozen import Record
from gpuhal.model.metrics import MetricSpec
from gpuhal.model.settings import SettingSpec
from gpuhal.protocols import Backend

T = TypeVar("T")

hookimpl = pluggy.HookimplMarker("gpuhal")
_hookspec = pluggy.HookspecMarker("gpuhal")


def _tuple(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(items)


@frozen(kw_only=True, eq=False, repr=False)
class PluginInfo(Record):
    """What a plugin says of itself before it touches a driver.

    `api` is the version that the plugin was written for: write it as a literal. An `automatic`
    plugin starts when none is named. Its own metrics and settings carry a prefix, as `acme.`.
    """

    vendor: str
    api: tuple[int, int]
    automatic: bool = True
    metrics: tuple[MetricSpec, ...] = field(default=(), converter=_tuple)
    settings: tuple[SettingSpec, ...] = field(default=(), converter=_tuple)

    def __attrs_post_init__(self) -> None:
        for name in [spec.name for spec in self.metrics] + [spec.name for spec in self.settings]:
            if "." not in name:
                raise ValueError(f"a plugin's own {name!r} needs a prefix: {self.vendor}.{name}")


class Hooks:
    @_hookspec(firstresult=True)
    def gpuhal_describe(self) -> PluginInfo | None:
        """Describe the plugin. It must not touch a driver."""

    @_hookspec(firstresult=True)
    def gpuhal_open(self, argument: str | None) -> Backend | None:
        """Start the driver, or raise `NoDriver`. `argument` is what follows `NAME:`, if any."""
