"""The report for a terminal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpuhal.conformance.formats.summary import (
    by_rule,
    caveats,
    describe_failure,
    overall,
    subject,
    tally,
)
from gpuhal.conformance.report import Report, Result, Verdict
from gpuhal.model.text import printable

_IN_FULL = 2  # for each rule; its other devices are only named


def render(report: Report, verbose: bool) -> str:
    parts = [_lines(_heading(report)), _lines(_rules(report) if verbose else _chapters(report))]
    parts += _failures(report, verbose)
    parts.append(_lines(f"problem: {problem}" for problem in report.problems))
    outcome = f"{'PASSED' if report.passed else 'FAILED'} in {report.seconds:.1f} s"
    parts.append(_lines([f"{outcome}: {tally(report.results)}", *caveats(report)]))
    return "\n\n".join(filter(None, parts)) + "\n"


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def _heading(report: Report) -> Iterator[str]:
    plugins, mode = report.options["plugins"], report.options["mode"]
    yield f"gpuhal {report.versions['gpuhal']} conformance: {plugins} ({mode})"
    models = Counter(it.name or "unnamed" for it in report.devices if it.parent_id is None)
    yield from (f"  {count} x {name}" for name, count in models.items())
    if partitions := len(report.devices) - models.total():
        yield f"  {partitions} partitions"


def _chapters(report: Report) -> Iterator[str]:
    from gpuhal.conformance.rules import CHAPTERS

    for prefix, title in CHAPTERS.items():
        if results := [result for result in report.results if result.rule.startswith(prefix)]:
            yield f"{prefix}  {title:<22}{tally(results)}"


def _rules(report: Report) -> Iterator[str]:
    for rule, results in by_rule(report).items():
        yield f"{rule}  {overall(results):<13}{report.rules[rule]}"
        notes = dict.fromkeys(result.detail for result in results if result.detail)
        yield from (f"{'':<22}({note})" for note in notes)


def _failures(report: Report, verbose: bool) -> Iterator[str]:
    """One mistake can fail a hundred checks, so what has been explained once is only named."""
    explained: dict[tuple[Verdict, str, str], str] = {}
    named = []
    for rule, results in by_rule(report).items():
        for verdict in (Verdict.FAILED, Verdict.WAIVED):
            in_full, others = 0, defaultdict(list)
            for result in (it for it in results if it.verdict == verdict):
                account = verdict, result.seen, result.cause
                if verbose or (account not in explained and in_full < _IN_FULL):
                    explained[account], in_full = rule, in_full + 1
                    yield describe_failure(report, result)
                else:
                    others[explained.get(account, rule)].append(result)
            for first, alike in others.items():
                how = f"also {verdict}" if first == rule else f"{verdict} as {first} did,"
                named.append(f"{rule} {how} on {_subjects(report, alike)}")
    yield _lines(named)


def _subjects(report: Report, results: list[Result]) -> str:
    ids = {result.device for result in results}
    indexes = [str(it.index) for it in report.devices if it.id in ids and it.parent_id is None]
    if len(indexes) == len(results) > 1:
        return f"devices {', '.join(indexes)}"
    return "; ".join(subject(report, result.device) for result in results)
