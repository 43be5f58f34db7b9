"""gpuhal's pytest plugin. Every pytest run loads it, so it imports nothing of gpuhal."""

from typing import Any


def pytest_pycollect_makeitem(collector: Any, name: str, obj: object) -> Any:
    """Collect each `gpuhal.conformance.Suite` that a test module holds under a test's name."""
    # Asked of the type, since a mock or a lazy proxy would answer to any attribute.
    collect = getattr(type(obj), "_gpuhal_collect", None)
    return collect(obj, collector, name) if collect and collector.funcnamefilter(name) else None
