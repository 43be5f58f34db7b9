"""A scheduler that moves a job off a GPU that dies. Run it: python examples/scheduler.py

`run_to_completion` suits any host. `main` gives it a simulated one, and pulls a card out.
"""

import contextlib
import os
import subprocess
import sys

from gpuhal.scheduling import Pool, Request, place
from gpuhal_mock import Simulation


def run_to_completion(host, pool, request, command, on_start=lambda: None):
    """Run `command` on leased devices, and start it again on others whenever one fails."""
    while True:
        with pool.acquire(request, timeout=60, label=command[0]) as lease:
            job = subprocess.Popen(command, env={**os.environ, **lease.env})
            try:
                lease.attach(job.pid)  # the lease now outlasts a crash of this scheduler
                print("started on", [device.index for device in lease.devices], flush=True)
                on_start()
                failed = watch(host, lease, job)
            finally:
                job.kill()
                job.wait()
        if failed is None:
            return job.returncode
        print(f"GPU {failed.index} has failed; moving the job", flush=True)


def watch(host, lease, job):
    """Wait until a leased device fails, and return it, or until the job ends."""
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(timeout=0.1)
        # Health comes first, since a dying GPU usually takes its job with it.
        for device in lease.devices if job.returncode != 0 else ():
            if host.device(device.id).health().state == "failed":
                return device
        if job.returncode is not None:
            return None


def main():
    # Stands in for a training job that never finishes on a dead GPU.
    training = """if True:
        import os, sys, time
        while sys.argv[1] in os.environ["CUDA_VISIBLE_DEVICES"]:
            time.sleep(0.1)
    """
    with Simulation("dgx1-v100") as machine, machine.open(timeout=30) as host:
        request = Request(count=2, memory_bytes=8 << 30)
        doomed = place(host.snapshot(), request)[0]
        command = [sys.executable, "-c", training, doomed.id]
        code = run_to_completion(host, Pool(host), request, command, lambda: machine.lose(doomed))
        print("finished with exit code", code)


if __name__ == "__main__":
    main()
