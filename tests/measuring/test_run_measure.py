"""`gpuhal run --measure`, as a real process."""

import re
import signal
import subprocess
import sys

import pytest

from gpuhal.scheduling import read_leases
from support import stand_ins
from support.command import GPUHAL, run_gpuhal


@pytest.fixture
def driver():
    driver = stand_ins.nvml(chips=2)
    driver.load(1, 100)
    return driver


@pytest.fixture
def words(driver, tmp_path):
    return ["run", "-p", driver.plugin, "-d", "1", "--ledger", tmp_path / "l.db", "--measure", "--"]


def test_the_figures_follow_the_job_whose_output_and_code_stay(words, tmp_path):
    done = run_gpuhal(*words, "sh", "-c", "echo trained; sleep 0.5; exit 7")
    assert (done.returncode, done.stdout) == (7, "trained\n")
    (watts,) = re.findall(r"(?m)^1 +NVIDIA H100.* J +(\d+) W +0 MiB +100%$", done.stderr)
    assert 660 <= int(watts) < 2 * 665  # The readings span a little more than the job.
    assert not read_leases(tmp_path / "l.db") and "left processes" not in done.stderr


@pytest.mark.integration
def test_a_job_that_a_signal_ends_is_measured(words):
    command = [*GPUHAL, *words, "sh", "-c", "sleep 0.3; echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as wrapper:
        wrapper.stdout.readline()
        wrapper.terminate()
        assert b" J " in wrapper.stderr.read()
    assert wrapper.returncode == -signal.SIGTERM


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_sick_driver_does_not_cost_the_job(driver, words, tmp_path, fault):
    job = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*GPUHAL, *words, *job], text=True, **pipes) as wrapper:
        wrapper.stdout.readline()
        getattr(driver, fault)("*", chip=1)
        with pytest.raises(subprocess.TimeoutExpired):
            wrapper.wait(0.5)
        _, printed = wrapper.communicate("\n", timeout=60)
    assert wrapper.returncode == 0 and "Not known: energy" in printed
    assert not read_leases(tmp_path / "l.db")


@pytest.mark.parametrize(
    ("content", "mode", "code", "cause"),
    [
        (None, None, 127, "No such file"),
        ("#!/bin/sh\n", 0o644, 126, "Permission denied"),
        ("#!/bin/sh\r\n", 0o755, 127, "the interpreter that it names was not found"),
        ("\0", 0o755, 126, "Exec format error"),
    ],
)
def test_a_command_that_cannot_start_has_no_figures(words, tmp_path, content, mode, code, cause):
    program = tmp_path / "program"
    if content:
        program.write_text(content)
        program.chmod(mode)
    done = run_gpuhal(*words, program)
    (line,) = done.stderr.splitlines()
    assert done.returncode == code and "cannot run" in line and cause in line
    assert not read_leases(tmp_path / "l.db")


def test_a_job_that_itself_gives_the_code_of_an_absent_command_has_figures(words):
    done = run_gpuhal(*words, "sh", "-c", "exit 127")
    assert done.returncode == 127 and "NVIDIA H100" in done.stderr
