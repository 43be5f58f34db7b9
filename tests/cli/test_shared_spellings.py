"""What one command takes, the others take too."""

import argparse
from importlib import import_module

import pytest

from gpuhal.cli._request import request_from
from gpuhal.scheduling import Request


def parsed(command, *words):
    """Parsing alone, so that no server starts and no cluster is looked for."""
    parser = argparse.ArgumentParser()
    import_module(f"gpuhal.cli.{command}").configure(parser)
    return parser.parse_args(words)


@pytest.mark.parametrize(
    ("command", "option"),
    [("run", "wait-timeout"), ("snapshot", "window"), ("serve", "read-timeout"), ("fleet", "wait")],
)
def test_a_time_may_have_a_unit(command, option):
    assert vars(parsed(command, f"--{option}", "2m"))[option.replace("-", "_")] == 120
    with pytest.raises(SystemExit):
        parsed(command, f"--{option}", "nan")


def test_a_wait_and_a_window_may_be_zero_but_not_a_read_timeout():
    assert parsed("run", "--wait-timeout", "0").wait_timeout == 0
    assert parsed("snapshot", "--window", "0s").window == 0
    with pytest.raises(SystemExit):
        parsed("serve", "--read-timeout", "0")


@pytest.mark.parametrize("command", ["run", "fleet"])
def test_a_job_is_described_alike(command):
    words = "-n", "2", "--memory", "1GiB", "--model", "H100", "--numa-node", "1"
    expected = Request(2, memory_bytes=1 << 30, model="H100", numa_node=1)
    assert request_from(parsed(command, *words)) == expected


def test_a_snapshot_takes_patterns_of_metrics(cli):
    device = cli("-p", "mock", "snapshot", "--metrics", "clock_sm_*,power_watts").json["devices"][0]
    assert {"clock_sm_hertz", "power_watts"} <= device["metrics"].keys()
    assert "clock_memory_hertz" not in device["metrics"]


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_an_export_says_that_its_devices_are_simulated(cli, scheduler):
    assert "simulated" in cli("-p", "mock:dgx-h100", "export", scheduler).err.lower()


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_an_export_names_a_plugin_whose_devices_it_lacks(cli, broken, scheduler):
    assert "plugin broken did not start" in cli("export", scheduler).err
