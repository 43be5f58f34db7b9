"""How the host addresses a plugin, whether it runs in this process or in a worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gpuhal.host.loading import Started
from gpuhal.model.errors import GpuHalError
from gpuhal.protocols import Sampler

WRITES = frozenset({"settings.set", "settings.reset", "settings.run"})


class Ref(NamedTuple):
    """A device. `identity` finds it again in a restarted worker; `id` labels its errors."""

    id: str
    position: int
    identity: str | None = None
    partition: str | None = None


class Request(NamedTuple):
    """A method of a device, by its path, or one of `Session`'s own operations."""

    ref: Ref | None
    operation: str
    arguments: tuple[Any, ...] = ()


class Channel(Protocol):
    isolated: bool

    @property
    def restarts(self) -> int: ...

    def start(self, deadline: float) -> Started: ...

    def call(self, request: Request) -> Any: ...

    def call_each(self, requests: Sequence[Request], deadline: float) -> list[Any]:
        """A result or a `GpuHalError` for each request. A `links` request comes last."""

    def sampler(self, ref: Ref, names: tuple[str, ...]) -> Sampler: ...

    def trouble(self, ref: Ref) -> GpuHalError | None:
        """Why a call on this device is being refused, if one is."""

    def close(self) -> None: ...


def among_those_that_answered(
    links: Request, requests: Sequence[Request], results: Mapping[int, Any]
) -> Request:
    """The `links` request without the devices that are stuck or that crashed."""
    silent = {
        request.ref
        for index, request in enumerate(requests)
        if index not in results or isinstance(results[index], GpuHalError)
    }
    return links._replace(arguments=tuple(ref for ref in links.arguments if ref not in silent))
