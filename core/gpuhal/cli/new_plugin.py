"""Write the package gpuhal-NAME: a working plugin with sample devices, and tests that pass."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpuhal.cli._output import message
from gpuhal.conformance.scaffold import write_plugin


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the plugin's name, as in acme")


def run(arguments: argparse.Namespace) -> int:
    folder = write_plugin(arguments.name, Path())
    message(f"wrote {folder}; its README says what to change. To try it:")
    message(f"  cd {folder} && pip install -e '.[test]' && pytest && gpuhal -p {arguments.name}")
    return 0
