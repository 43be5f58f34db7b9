"""The report as one page, with no script and nothing to fetch."""

from __future__ import annotations

from typing import Any

from gpuhal.conformance.formats import summary
from gpuhal.conformance.report import Report
from gpuhal.conformance.rules import CHAPTERS
from gpuhal.model.text import printable


def require_jinja() -> Any:
    try:
        import jinja2
    except ImportError:
        raise ImportError(
            "the HTML report needs jinja2: pip install 'gpuhal[conformance]'"
        ) from None
    return jinja2


def _as_text(value: object) -> object:
    if hasattr(value, "__html__"):  # a macro's output, which is escaped already
        return value
    return "\N{EN DASH}" if value is None else printable(value)


def render(report: Report) -> str:
    jinja2 = require_jinja()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuhal.conformance"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    chapters: dict[str, dict[str, Any]] = {}
    for rule, results in summary.by_rule(report).items():
        chapters.setdefault(CHAPTERS.get(rule[:3], rule[:3]), {})[rule] = results
    page: str = environment.get_template("report.html").render(
        report=report, chapters=chapters, summary=summary
    )
    return page
