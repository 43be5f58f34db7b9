"""Show this machine's GPUs or, where it has none, a simulated machine. `make run` runs this."""

import sys

import gpuhal
from gpuhal.cli import main

with gpuhal.open(isolated=True) as host:
    devices, plugins = host.devices, host.plugins

options = []
if not devices:
    states = ", ".join(f"{plugin.name}: {plugin.state}" for plugin in plugins)
    print(f"No GPUs were found on this machine ({states}).")
    print("`gpuhal doctor` says why. Here is the simulated machine `mixed` instead.\n")
    options = ["-p", "mock:mixed"]

print("$ gpuhal", *options, "list", flush=True)
sys.exit(main([*options, "list"]))
