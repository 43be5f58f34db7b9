"""What the forms of a report share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from gpuhal.conformance.report import Report, Result, Verdict
from gpuhal.model.text import printable

_WORST_FIRST = (
    Verdict.FAILED,
    Verdict.WAIVED,
    Verdict.PASSED,
    Verdict.NOT_RUN,
    Verdict.UNSUPPORTED,
)


def caveats(report: Report) -> Iterator[str]:
    if report.simulated:
        yield "Simulated devices: this report says nothing about real hardware."
    if "only" in report.options:
        yield "A partial run: only some of the rules were chosen."


def subject(report: Report, device_id: str | None) -> str:
    for device in report.devices:
        if device.id == device_id:
            kind = "a partition of device" if device.parent_id else "device"
            return f"{kind} {device.index} ({device.name or 'unnamed'}, {device.id})"
    return "the plugin"


def by_rule(report: Report) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {rule: [] for rule in report.rules}
    for result in report.results:
        grouped[result.rule].append(result)
    return grouped


def overall(results: Iterable[Result]) -> Verdict:
    verdicts = {result.verdict for result in results}
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), Verdict.NOT_RUN)


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[it]} {it.replace('_', ' ')}" for it in Verdict if counts[it])


def describe_failure(report: Report, result: Result) -> str:
    lines = [
        f"{result.rule} {result.verdict} on {subject(report, result.device)}",
        f"  rule:         {report.rules[result.rule]}",
        f"  expected:     {result.expected}",
        f"  seen:         {result.seen}",
        f"  likely cause: {result.cause}",
        *([f"  waived:       {result.detail}"] if result.verdict == Verdict.WAIVED else []),
    ]
    return "\n".join(map(printable, lines))
