"""What a run found, and its JSON form."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime

from attrs import field, frozen

from gpuhal.model import codec
from gpuhal.model.enums import TextEnum
from gpuhal.model.errors import InputError
from gpuhal.model.frozen import freeze
from gpuhal.model.records import DeviceInfo, PluginStatus

FORMAT = 1


class Verdict(TextEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    WAIVED = "waived"
    NOT_RUN = "not_run"


@frozen
class Result:
    """One rule on one device, or on the plugin as a whole if `device` is None.

    A failure, waived or not, has `expected`, `seen` and the likely `cause`. `detail` is a waiver's
    reason, why the rule did not apply, or what a rule that passed measured.
    """

    rule: str
    device: str | None
    verdict: Verdict
    detail: str = ""
    expected: str = field(default="", kw_only=True)
    seen: str = field(default="", kw_only=True)
    cause: str = field(default="", kw_only=True)


@frozen(kw_only=True)
class Report:
    """`rules` has each rule's sentence. `problems` fail the run without being a rule's failure."""

    started_at: datetime
    seconds: float
    hostname: str
    versions: Mapping[str, str] = field(converter=freeze)
    options: Mapping[str, str] = field(converter=freeze)
    plugins: tuple[PluginStatus, ...]
    devices: tuple[DeviceInfo, ...]
    rules: Mapping[str, str] = field(converter=freeze)
    results: tuple[Result, ...]
    problems: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return bool(self.devices) and not self.failures and not self.problems

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.verdict == Verdict.FAILED)

    @property
    def counts(self) -> dict[Verdict, int]:
        verdicts = [result.verdict for result in self.results]
        return {verdict: verdicts.count(verdict) for verdict in Verdict}

    @property
    def simulated(self) -> bool:
        """Whether any device is simulated, so that the report says nothing of hardware."""
        return any(device.simulated for device in self.devices)

    def to_json(self, *, indent: int | None = 2) -> str:
        summary = {"passed": self.passed, "simulated": self.simulated, "counts": self.counts}
        data = {"format": FORMAT, **codec.encode(summary), **codec.encode(self)}
        return json.dumps(data, indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not a whole JSON document: {error}") from None
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise InputError('not a conformance report: it has no "format" number')
        if data["format"] > FORMAT:
            raise InputError(f"the report has format {data['format']}: upgrade gpuhal")
        return codec.decode(cls, data, "report")

    def to_text(self, *, verbose: bool = False) -> str:
        """For a terminal: the failures and the totals, or with `verbose` every rule."""
        from gpuhal.conformance.formats.text import render

        return render(self, verbose)

    def to_junit(self) -> str:
        from gpuhal.conformance.formats.junit import render

        return render(self)

    def to_html(self) -> str:
        """One self-contained page. It needs the `conformance` extra."""
        from gpuhal.conformance.formats.html import render

        return render(self)
