"""Serve the devices' metrics for Prometheus, until interrupted."""

from __future__ import annotations

import argparse
import signal
import sys
import time

from gpuhal.cli._host import explain_absences, open_from
from gpuhal.cli._metrics import chosen_metrics
from gpuhal.cli._output import message
from gpuhal.cli._pace import seconds
from gpuhal.integrations.prometheus.collector import (
    DEFAULT_ADDRESS,
    DEFAULT_PORT,
    DEFAULT_TIMEOUT_SECONDS,
    Collector,
    serving,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", default=DEFAULT_ADDRESS, help="where to listen (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORT, help="0 takes a free one (default: %(default)s)"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--metrics",
        action="append",
        metavar="A,B",
        help="names or patterns to serve, instead of the cheap ones and the four activity ratios",
    )
    which.add_argument("--all-metrics", action="store_true", help="serve the whole catalogue")
    parser.add_argument(
        "--dcgm-names", action="store_true", help="add the series of NVIDIA's dcgm-exporter"
    )
    parser.add_argument(
        "--read-timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long a scrape waits for a device (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    with open_from(arguments) as host:
        explain_absences(host)
        words = ["*"] if arguments.all_metrics else arguments.metrics
        names = chosen_metrics(host, words) if words else None
        collector = Collector(
            host, names, dcgm_names=arguments.dcgm_names, timeout=arguments.read_timeout
        )
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with serving(collector, address=arguments.address, port=arguments.port) as url:
            message(f"serving {len(host.devices)} devices at {url}")
            while True:
                time.sleep(1)  # short, since a signal may go to another thread and not end it
