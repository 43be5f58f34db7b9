"""The rules as pytest items."""

from __future__ import annotations

from typing import Any


class Suite:
    """In a test module, `test_acme = Suite("acme")` gives one pytest item a rule and device.

    It takes the arguments of `run`, and does nothing until pytest collects it.
    """

    def __init__(self, *plugins: str, **options: Any) -> None:
        self._plugins = plugins
        self._options = options

    def _gpuhal_collect(self, parent: Any, name: str) -> Any:
        from gpuhal.conformance.pytest_items import SuiteCollector

        return SuiteCollector.from_parent(
            parent, name=name, plugins=self._plugins, options=self._options
        )
