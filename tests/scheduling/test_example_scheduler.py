import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/scheduler.py"


def test_the_example_moves_its_job_off_the_gpu_that_dies():
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=120)
    first, failure, second, end = output.splitlines()
    before, after = (json.loads(line.removeprefix("started on ")) for line in (first, second))
    assert failure == f"GPU {before[0]} has failed; moving the job"
    assert len(after) == 2 and before[0] not in after
    assert end == "finished with exit code 0"
