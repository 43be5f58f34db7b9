"""Checks that long use leaves memory, descriptors and threads flat. Exits 1 if it does not.

It only reads. Without --plugin it uses the tests' stand-in for NVML.
"""

import argparse
import gc
import os
import sys
from pathlib import Path

import gpuhal

NAMES = (
    *("memory_used_bytes", "utilization_ratio", "temperature_celsius", "power_watts"),
    *("clock_sm_hertz", "fan_speed_ratio", "tensor_active_ratio"),  # one absent, and one rate
)
MOST_GROWTH = 1.02  # of resident memory, from a tenth of the way to the end


def footprint():
    """Resident MB, descriptors, threads and processes, of this process and its workers."""
    gc.collect()
    tasks = Path("/proc/self/task").iterdir()
    pids = ["self", *(pid for task in tasks for pid in (task / "children").read_text().split())]
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    counts = (sum(len(os.listdir(f"/proc/{pid}/{it}")) for pid in pids) for it in ("fd", "task"))
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, *counts, len(pids)


def soak(title, work, times):
    for _ in range(times // 10):
        work()
    before = footprint()
    for _ in range(times - times // 10):
        work()
    after = footprint()
    counts = zip(("descriptors", "threads", "processes"), before[1:], after[1:], strict=True)
    flat = after[0] <= before[0] * MOST_GROWTH and after[1:] == before[1:]
    print(
        f"{times:>9,} {title:<34} memory x {after[0] / before[0]:.3f} ({after[0]:.1f} MB),",
        ", ".join(f"{name} {old} to {new}" for name, old, new in counts),
        "" if flat else "GROWS",
        flush=True,
    )
    return flat


def soak_mode(plugin, isolated, samples, cycles):
    def cycle():
        with gpuhal.open(plugin, isolated=isolated) as host:
            host.snapshot()
            host.devices[0].metrics.sampler(NAMES).read()

    mode = "isolated" if isolated else "in-process"
    with gpuhal.open(plugin, isolated=isolated) as host:
        flat = soak(f"samples, {mode}", host.devices[0].metrics.sampler(NAMES).read, samples)
    return soak(f"open-and-close cycles, {mode}", cycle, cycles) and flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--cycles", type=int, default=1_000)
    arguments = parser.parse_args()
    if not (plugin := arguments.plugin):
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support import stand_ins

        plugin = stand_ins.nvml().plugin
    modes = [soak_mode(plugin, it, arguments.samples, arguments.cycles) for it in (False, True)]
    return 0 if all(modes) else 1


if __name__ == "__main__":
    sys.exit(main())
