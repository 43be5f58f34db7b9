"""The suite on a real NVIDIA GPU, idle and beside another job. It never writes a setting."""

import subprocess
import sys

import pytest

from gpuhal import conformance

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

RUNS = 5
# They must have been judged, not skipped, for a pass to mean anything.
JUDGED = {"MEM-002", "PWR-004", "CLK-004", "MET-001", "RUN-001", "RUN-003", "RUN-005", "RUN-008"}

# Takes and frees memory all the time, and swings between idle and full power.
RESTLESS_JOB = """
import random, time, torch

a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(a @ a).sum().item()
print("running", flush=True)
while True:
    end, busy = time.monotonic() + random.uniform(0.1, 1.5), random.random() < 0.7
    while time.monotonic() < end:
        held = torch.empty(random.randrange(2 << 20, 4 << 30), dtype=torch.uint8, device="cuda")
        for _ in range(8 if busy else 0):
            a @ a
        torch.cuda.synchronize()
        del held
        torch.cuda.empty_cache()
        time.sleep(0 if busy else 0.02)
"""


@pytest.fixture
def restless_job():
    command = [sys.executable, "-c", RESTLESS_JOB]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "running\n"
            yield job
        finally:
            job.kill()


def expect_passes(runs, judged, **options):
    reports = [conformance.run("nvml", timeout=60, **options) for _ in range(runs)]
    print(reports[0].to_text(verbose=True), "seconds:", [report.seconds for report in reports])
    for report in reports:
        print(*(report.to_text().splitlines()[-1:] if report.passed else [report.to_text()]))
    assert [report.passed for report in reports] == [True] * runs
    for report in reports:
        assert judged <= {result.rule for result in report.results if result.verdict == "passed"}
        assert not report.simulated


def test_an_idle_card_passes_five_times():
    expect_passes(RUNS, JUDGED, active=True)


def test_a_card_beside_another_job_passes_five_times(restless_job):
    expect_passes(RUNS, JUDGED, active=True)
    assert restless_job.poll() is None


def test_it_passes_isolated_and_with_a_load_command():
    load = [sys.executable, "-c", RESTLESS_JOB]
    expect_passes(1, {"MEM-002", "LOD-001"}, isolated=True, load=load)
