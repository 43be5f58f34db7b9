"""The option `-o`, for commands whose output is a file's text."""

from __future__ import annotations

import argparse

from gpuhal.host.files import write_atomically


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, atomically")


def deliver(arguments: argparse.Namespace, text: str) -> None:
    if arguments.output in (None, "-"):
        print(text, end="")
    else:
        write_atomically(arguments.output, text)
