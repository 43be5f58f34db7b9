"""Pinned copies against PyTorch's, in turns, on one GPU. Exits 1 below 0.95 of its rate."""

import argparse
import statistics
import sys
import time

import torch

import gpuhal

TARGET = 0.95


def median_seconds(copies, rounds):
    """Each copy takes its turn in every round, so that a busy spell slows them alike."""
    seconds = [[] for _ in copies]
    for _ in range(rounds):
        for copy, taken in zip(copies, seconds, strict=True):
            start = time.perf_counter()
            copy()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in seconds]


def compare(runtime, size, rounds):
    """For each kind of copy: its name, gpuhal's rate and PyTorch's."""
    ours = runtime.allocate(size), runtime.allocate_pinned(size)
    theirs = (
        torch.zeros(size, dtype=torch.uint8, device="cuda"),
        torch.zeros(size, dtype=torch.uint8, pin_memory=True),
    )
    runtime.copy(*reversed(ours))  # touch the pages, as zeros() has
    our_stream, their_stream = runtime.stream(), torch.cuda.Stream()

    for direction, to, source in ("host to device", 0, 1), ("device to host", 1, 0):

        def blocking(to=to, source=source):
            runtime.copy(ours[to], ours[source])

        def torch_blocking(to=to, source=source):
            theirs[to].copy_(theirs[source])

        def queued(to=to, source=source):
            runtime.copy(ours[to], ours[source], stream=our_stream)
            our_stream.synchronize()

        def torch_queued(to=to, source=source):
            with torch.cuda.stream(their_stream):
                theirs[to].copy_(theirs[source], non_blocking=True)
            their_stream.synchronize()

        for how, *pair in ("blocking", blocking, torch_blocking), ("stream", queued, torch_queued):
            yield f"{direction}, {how}", *(size / it for it in median_seconds(pair, rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of a copy")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    with gpuhal.open("nvml") as host:
        device = host.device(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        print(f"{device.info.name}, PyTorch {torch.__version__}, {arguments.mib} MiB, medians")
        rows = list(compare(device.runtime, arguments.mib << 20, arguments.rounds))
    print(f"{'':26}{'gpuhal GB/s':>12}{'PyTorch GB/s':>14}{'ratio':>8}")
    for name, ours, theirs in rows:
        print(f"{name:26}{ours / 1e9:12.1f}{theirs / 1e9:14.1f}{ours / theirs:8.3f}")
    return int(any(ours < TARGET * theirs for _, ours, theirs in rows))


if __name__ == "__main__":
    sys.exit(main())
