"""Runs the real `gpuhal` command in a process of its own."""

import os
import subprocess
import sys

GPUHAL = [sys.executable, "-m", "gpuhal"]


def refuse_real_drivers(plugins):
    """A test that may write names its plugins, and a vendor's library by its stand-in's path."""
    assert plugins, "a test that writes must name its plugins"
    for plugin in plugins:
        name, _, argument = plugin.partition(":")
        assert name not in ("nvml", "ixml") or "stand-in" in argument, f"{plugin} may be real"


def run_gpuhal(*words, env=None, **options):
    words = [str(word) for word in words]
    if "set" in words or "--allow-writes" in words:
        refuse_real_drivers(
            [words[n + 1] for n, it in enumerate(words) if it in ("-p", "--plugin")]
        )
    options = {"capture_output": True, "text": True, "timeout": 120, **options}
    return subprocess.run([*GPUHAL, *words], env={**os.environ, **(env or {})}, **options)
