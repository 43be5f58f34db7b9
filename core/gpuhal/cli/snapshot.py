"""Print the whole machine as JSON. `gpuhal -p mock:FILE` replays it anywhere."""

from __future__ import annotations

import argparse

from gpuhal.cli._host import open_from
from gpuhal.host.files import write_atomically
from gpuhal.model.enums import MetricKind

DEFAULT_WINDOW_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, atomically")
    parser.add_argument(
        "--redact",
        action="store_true",
        help="replace serials, UUIDs, paths, and host and process names, for a bug report",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--metrics",
        type=_names,
        action="extend",
        metavar="A,B",
        help="read these metrics instead of the cheap ones",
    )
    which.add_argument("--all-metrics", action="store_true", help="read the whole catalogue")
    parser.add_argument(
        "--window",
        type=float,
        metavar="SECONDS",
        help=f"the time that rates cover (default: {DEFAULT_WINDOW_SECONDS} if any is asked for)",
    )
    parser.add_argument("--json", action="store_true", help="accepted; the output is always JSON")


def _names(text: str) -> list[str]:
    if names := text.replace(",", " ").split():
        return names
    raise argparse.ArgumentTypeError("name at least one metric")


def run(arguments: argparse.Namespace) -> int:
    with open_from(arguments) as host:
        catalogue = host.metric_catalogue
        names = list(catalogue) if arguments.all_metrics else arguments.metrics
        window = arguments.window
        if window is None:
            kinds = {catalogue[name].kind for name in names or () if name in catalogue}
            window = DEFAULT_WINDOW_SECONDS if MetricKind.RATE in kinds else 0
        snapshot = host.snapshot(names, window_seconds=window)
    text = (snapshot.redacted() if arguments.redact else snapshot).to_json()
    if arguments.output in (None, "-"):
        print(text)
    else:
        write_atomically(arguments.output, text + "\n")
    return 0
