"""The `gpuhal` command. Each command's module parses and prints, and decides nothing."""

from gpuhal.cli._main import main

__all__ = ["main"]
