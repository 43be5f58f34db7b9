"""What all the commands share: options, exit codes, and text that stays text."""

import csv
import gc
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from wcwidth import wcswidth

from support import stand_ins
from support.command import GPUHAL, run_gpuhal
from support.terminal import Terminal

ROOT = Path(__file__).parents[2]
PROFILES = ["dgx-h100", "dgx1-v100", "pcie-l40s", "a100-mig", "iluvatar-bi150", "mixed", "laptop"]
TABLES = ["list", "info", "watch -n 1", "metrics", "topology", "processes", "health", "set"]
HOSTILE = "evil\x1b[2J\x9b31m\r\n\u202e\x07name"


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("command", [*TABLES, "doctor"])
def test_tables_fit_80_columns_and_say_simulated(cli, monkeypatch, profile, command):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli("-p", f"mock:{profile}", *command.split())
    assert result.code == 0
    assert max(map(len, result.out.splitlines())) <= 80
    assert "simulated" in result.out.lower()
    assert not re.search(r"\bNone\b|\bnan\b|\x1b", result.out)


def test_both_vendors_plugins_serve_every_command(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    plugins = "-p", stand_ins.nvml().plugin, "-p", stand_ins.ixml().plugin
    for command in [*TABLES, "doctor", "info --all", "events --duration 1ms"]:
        result = cli(*plugins, *command.split())
        assert result.code == 0, (command, result.err)
        assert all(len(line) <= 80 for line in result.out.splitlines()), command
        assert "simulated" not in result.out.lower() or command.startswith(("info", "doctor"))


@pytest.mark.parametrize("command", TABLES)
def test_json_marks_each_simulated_device(cli, command):
    devices = cli("-p", "mock:mixed", *command.split(), "--json").json["devices"]
    assert {device["simulated"] for device in devices} == {True}


@pytest.mark.parametrize("command", [*TABLES, "query", "events"])
def test_no_hardware_is_a_message_and_exit_0(cli, odd, command):
    result = cli("-p", odd(), *command.split())
    assert result.code == 0
    assert "no GPUs found" in result.err and "gpuhal doctor" in result.err


@pytest.mark.parametrize("command", ["list", "info", "topology", "processes", "health", "set"])
def test_no_hardware_is_still_json(cli, odd, command):
    assert cli("-p", odd(), command, "--json").json["devices"] == []


@pytest.mark.parametrize(
    "command",
    ["list", "info", "watch -n 1", "query", "topology", "processes", "health", "doctor"],
)
def test_a_drivers_text_cannot_steer_the_terminal(cli, odd, command):
    result = cli("-p", odd(HOSTILE), *command.split())
    assert r"evil\x1b[2J\x9b31m\r\n\u202e\x07name" in result.out
    assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2", "@SUM(A1)", ' =cmd|"x",y'])
def test_a_name_is_no_formula_in_csv(cli, odd, name):
    (row,) = csv.DictReader(io.StringIO(cli("-p", odd(name), "query").out))
    assert row["name"] == f"'{name}"


def test_json_keeps_text_exactly(cli, odd):
    assert cli("-p", odd(HOSTILE), "list", "--json").json["devices"][0]["name"] == HOSTILE


@pytest.mark.parametrize("command", ["list", "info", "topology", "processes", "health", "doctor"])
@pytest.mark.parametrize("columns", [60, 80])
def test_long_and_wide_names_fit(cli, odd, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    result = cli("-p", odd("天垓" * 40, "x" * 300, "e\u0301" * 90), command)
    assert "天垓" in result.out
    assert max(map(wcswidth, result.out.splitlines())) <= columns


def test_columns_line_up_after_wide_characters(cli, odd):
    lines = cli("-p", odd("天垓100", "plain"), "health").out.splitlines()
    assert len({wcswidth(line.partition("0000:")[0]) for line in lines[1:3]}) == 1


def test_too_many_columns_go_on_in_a_block_below_with_values_whole(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    device = cli("-p", "mock:mixed", "--json").json["devices"][0]
    output = cli("-p", "mock:mixed", "list", "0", "--wide").out
    assert {device["id"], device["pci_address"], "0/81559", "ok"} <= set(output.split())
    assert max(map(len, output.splitlines())) <= 80


def test_a_pipe_gets_whole_rows(cli, odd):
    assert cli("-p", odd("x" * 300), "list").row("0")[1] == "x" * 300


def test_an_ascii_locale_gets_escapes(odd):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    result = run_gpuhal("-p", odd("天"), "processes", env=env)
    assert result.returncode == 0
    assert r"\u5929" in result.stdout


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_on_a_terminal(toy, env, coloured):
    with Terminal("-p", toy, env=env) as terminal:
        assert terminal.finish() == 0
    assert ("\x1b[32mok\x1b[0m" in terminal.text) == coloured
    assert ("\x1b" in terminal.text) == coloured


def test_options_go_before_after_and_between(cli, toy):
    before = cli("-p", toy, "-d", "1", "--json").json["devices"]
    between = cli("list", "1", "-p", toy, "--json", "TOY-1").json["devices"]
    assert [it["id"] for it in before] == [it["id"] for it in between] == ["TOY-1abc"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lsit", "did you mean 'list'"),
        ("info 9", "no device is '9'"),
        ("info TOY", "ambiguous"),
        ("info 0/0", "device 0 has 0"),
        ("list 0,", "no device is ''"),
        ("query power", "did you mean 'power_watts'"),
        ("query -i nan", "not a time"),
        ("query -i 0", "not a time"),
        ("query -n 0", "not a whole number"),
        ("watch -m heat", "unknown metric"),
        ("metrics zzz", "unknown metric"),
        ("list --timeout -1", "not a time"),
        ("events --kind fire", "invalid choice"),
        ("health --override xid_13", "CODE=SEVERITY"),
        ("health --override pcie_narow=info", "did you mean 'pcie_narrow'"),
        ("health --override xid_13=fatal", "unknown severity"),
        ("health --override xid_13=info:drian", "did you mean 'drain'"),
    ],
)
def test_a_mistake_names_its_cause_and_exits_2(cli, toy, words, cause):
    result = cli("-p", toy, *words.split())
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_a_named_plugin_that_fails_exits_1(cli, broken):
    result = cli("-p", broken)
    assert result.code == 1
    assert "library and kernel module differ" in result.err


def test_an_automatic_plugin_that_fails_is_mentioned(cli, broken):
    result = cli("list")
    assert result.code == 0
    assert "library and kernel module differ" in result.err


def test_a_reader_that_leaves_ends_the_command_quietly(toy):
    words = [*GPUHAL, "-p", toy, "query", "power_watts", "-i", "10ms"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_a_full_disk_is_an_error(toy):
    with open("/dev/full", "w") as full:
        result = run_gpuhal("-p", toy, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert result.stderr.splitlines() == ["gpuhal: No space left on device"]


def test_list_loads_no_library_that_it_does_not_need(toy):
    script = "import sys, gpuhal.cli; gpuhal.cli.main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "-p", toy], text=True)
    assert "TOY-0abc" in output
    assert not {"wcwidth", "gpuhal.cli.info", "gpuhal.host.diagnosis"} & set(output.split())


@pytest.mark.parametrize("has_devices", [False, True])
def test_first_look(odd, monkeypatch, has_devices):
    monkeypatch.setenv("GPUHAL_PLUGINS", odd("Real Thing") if has_devices else odd())
    output = subprocess.check_output([sys.executable, ROOT / "examples/first_look.py"], text=True)
    assert ("Real Thing" in output) == has_devices
    assert ("No GPUs were found" in output) == ("Simulated" in output) == (not has_devices)


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("hang for good", "info"),
        ("hang for good", "query -n 3 -i 10ms"),
        *(("crash", it) for it in ["list", "info", "query -n 3 -i 10ms", "watch -n 3 -i 10ms"]),
    ],
)
@pytest.mark.integration
def test_a_sick_device_is_asked_once_and_the_others_are_read(toy, tmp_path, fault, command):
    (tmp_path / "power.1").write_text(fault)
    timeout = 60 if fault == "crash" else 5
    result = run_gpuhal("-p", toy, "--timeout", timeout, *command.split(), "--json")
    assert result.returncode == 0, result.stderr
    if command.startswith("query"):
        devices = [json.loads(line) for line in result.stdout.splitlines()[-4:]]
    else:
        last = result.stdout.splitlines()[-1] if command.startswith("watch") else result.stdout
        devices = json.loads(last)["devices"]
        assert [it["health"]["state"] for it in devices] == ["ok", "failed", "ok", "ok"]
    assert [it["metrics"].get("power_watts") for it in devices] == [71.5, None, 73.5, 74.5]
    reason = devices[1]["missing"]["power_watts"]["reason"]
    assert reason == ("driver_error" if fault == "crash" else "timeout")
    if fault != "crash":  # a spare worker may try it again, but the command's own does not
        workers = [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()]
        assert workers.count(workers[0]) == 1


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_sound_machine_passes_though_the_standard_streams_are_closed(closed):
    script = f'"$@" -p mock:laptop health {closed}'
    assert subprocess.run(["sh", "-c", script, "sh", *GPUHAL], capture_output=True).returncode == 0


def test_a_program_that_calls_main_keeps_its_garbage_collector(cli):
    assert cli("-p", "mock", "list").code == 0
    assert gc.isenabled()
