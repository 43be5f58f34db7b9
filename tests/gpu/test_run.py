import json
import sys

import pytest

from support.command import run_gpuhal

pytestmark = pytest.mark.gpu

JOB = """if True:
    import json, os, sys, torch
    from gpuhal.scheduling import read_leases
    (lease,) = read_leases(sys.argv[1])
    print(json.dumps({
        "seen": [
            str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())
        ],
        "leased": [device.id for device in lease.devices],
        "variable": os.environ["CUDA_VISIBLE_DEVICES"],
        "holds": os.getpid() in [holder.pid for holder in lease.holders],
        "sum": torch.ones(1000, device="cuda").sum().item(),
    }))
"""


def test_a_pytorch_job_sees_its_leased_card(tmp_path):
    ledger = tmp_path / "leases.db"
    options = "-p", "nvml", "--memory", "1GiB", "--ledger", ledger
    done = run_gpuhal("run", *options, "--", sys.executable, "-c", JOB, ledger)
    assert done.returncode == 0, done.stderr
    job = json.loads(done.stdout)
    (leased,) = job["leased"]
    assert job["variable"] == leased
    assert job["seen"] == [leased.partition("-")[2]]
    assert job["holds"] and job["sum"] == 1000
    assert json.loads(run_gpuhal("leases", "--json", "--ledger", ledger).stdout)["leases"] == []
