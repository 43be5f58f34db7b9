import pytest

from gpuhal.host import opening
from support.command import run_gpuhal


@pytest.fixture
def writes(tmp_path):
    """Gives the writes that have reached the toy's driver, as `SETTING DEVICE`."""
    for name in ("power_limit_watts", "compute_mode"):
        for device in range(4):
            (tmp_path / f"{name}.{device}").write_text("note")
    log = tmp_path / "log"
    log.touch()
    return lambda: [" ".join(line.split()[1:3]) for line in log.read_text().splitlines()]


def test_settings_are_shown_with_their_choices(cli, toy):
    result = cli("-p", toy, "set")
    assert result.row("GPU") == ["GPU", "0,", "1,", "2,", "3"]
    assert " ".join(result.row("power_limit_watts")[1:]) == "300W - 100W to 400W"
    (device,) = cli("-p", toy, "set", "power_limit", "ecc_mode", "-d", "1", "--json").json[
        "devices"
    ]
    assert device["settings"]["power_limit_watts"]["current"] == 300
    assert device["settings"]["ecc_mode"]["current"] is None
    assert device["missing"]["ecc_mode"]["reason"] == "not_supported"


def test_a_change_reaches_the_named_devices_alone(toy, writes):
    result = run_gpuhal(
        "-p", toy, "set", "power_limit=250W", "-d", "1,3", "compute_mode=prohibited"
    )
    assert result.returncode == 0
    assert writes() == [f"{it} {n}" for n in (1, 3) for it in ("power_limit_watts", "compute_mode")]
    first = result.stdout.splitlines()[1].split()
    assert first == ["1", "power_limit_watts", "300W", "250W", "250W", "done"]


def test_reset_writes_the_default(cli, toy, writes):
    result = cli("-p", toy, "set", "--all", "--reset", "power_limit", "--json")
    assert [it["after"]["current"] for it in result.json["changes"]] == [300] * 4
    assert len(writes()) == 4


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("power_limit_watts=250", 250),
        ("power_limit=0.25kW", 250),
        ("power_limit=250500mW", 250.5),
        ("power_limit=250 w", 250),
        ("locked_sm_clock=1.41GHz", [1_410_000_000] * 2),
        ("locked_sm_clock=1200-1410mhz", [1_200_000_000, 1_410_000_000]),
        ("locked_sm_clock=1.2GHz,1410MHz", [1_200_000_000, 1_410_000_000]),
        ("locked_sm_clock=1.2e9,1.41e9", [1_200_000_000, 1_410_000_000]),
        ("persistence_mode=OFF", False),
        ("compute_mode=exclusive_process", "exclusive_process"),
    ],
)
def test_values_are_read_in_human_units(cli, assignment, value):
    result = cli("-p", "mock:dgx-h100", "set", "-d", "0", assignment, "--json")
    (change,) = result.json["changes"]
    assert (change["value"], change["outcome"]) == (value, "done")


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("power_limit=250W", 2, "-d DEVICE, or --all"),
        ("--reset power_limit", 2, "-d DEVICE, or --all"),
        ("--all -d 0 power_limit=250W", 2, "not both"),
        ("--all power_limit=250MHz", 2, "is in W, mW, kW"),
        ("--all power_limit=250000MW", 2, "is in W, mW, kW"),
        ("--all power_limit=nan", 2, "takes a number"),
        ("--all power_limit=1e999", 2, "cannot be"),
        ("--all power_limit=", 2, "takes a number"),
        ("--all power_limt=250W", 2, "did you mean 'power_limit_watts'"),
        ("--all power_limit=250W power_limit_watts=200", 2, "more than once"),
        ("--all power_limit=250W compute_mode", 2, "has no value"),
        ("--all compute_mode=prohibited power_limit=900W", 2, "allows 100W to 400W"),
        ("--all power_limit=250W compute_mode=x", 2, "allows default | prohibited"),
        ("--all power_limit=250W ecc_mode=maybe", 2, "on or off"),
        ("--all power_limit=250W ecc_mode=on", 1, "ecc_mode: not supported"),
        ("--all power_limit=250W --action clear_ecc_counts", 1, "not supported"),
        ("--all power_limit=250W --action clear_ecc", 2, "did you mean"),
        ("--all power_limit=250W --reset compute_mod", 2, "did you mean"),
    ],
)
def test_one_bad_word_means_that_nothing_is_written(cli, toy, writes, words, code, cause):
    result = cli("-p", toy, "set", *words.split())
    assert (result.code, result.out, writes()) == (code, "", [])
    assert cause in result.err


def test_a_value_that_the_last_device_refuses_is_written_to_none(cli, toy, writes):
    result = cli("-p", toy, "-p", "mock:dgx-h100", "set", "-d", "0,4", "power_limit=100W")
    assert (result.code, writes()) == (2, [])
    assert "GPU 4: power_limit_watts cannot be 100W" in result.err


def test_a_dry_run_and_showing_never_open_the_host_writable(cli, toy, writes, monkeypatch):
    real_open, modes = opening.open_host, []

    def noting_open(plugins, **options):
        modes.append(options["writable"])
        return real_open(plugins, **options)

    monkeypatch.setattr(opening, "open_host", noting_open)
    result = cli("-p", toy, "set", "--all", "power_limit=250W", "--dry-run")
    assert result.row("3")[2:] == ["300W", "250W", "-", "planned"]
    assert cli("-p", toy, "set", "--all", "power_limit=50W", "--dry-run").code == 2
    cli("-p", toy, "set")
    assert (modes, writes()) == ([False] * 3, [])


def test_a_write_that_fails_stops_the_rest_and_all_is_accounted_for(cli, toy, writes, tmp_path):
    (tmp_path / "power_limit_watts.1").write_text("lost")
    result = cli("-p", toy, "set", "--all", "power_limit=250W", "--json")
    assert result.code == 1
    outcomes = [change["outcome"] for change in result.json["changes"]]
    assert outcomes == ["done", "failed", "not_made", "not_made"]
    assert writes() == ["power_limit_watts 0", "power_limit_watts 1"]
    assert "GPU 1: power_limit_watts: gone" in result.err


def test_a_pending_value_is_told_from_the_current_one(cli):
    result = cli("-p", "mock:dgx-h100", "set", "-d", "0", "ecc_mode=off")
    assert result.row("0")[2:] == ["on", "off", "on", "(pending", "off)", "done"]
    assert "after the next reset" in result.out


def test_an_action_runs(cli):
    result = cli("-p", "mock:dgx-h100", "set", "-d", "0", "--action", "clear_ecc_counts")
    assert (result.code, result.row("0")[-1]) == (0, "done")


def test_a_change_on_a_machine_without_devices_is_not_a_success(cli, odd):
    assert cli("-p", odd(), "set", "--all", "power_limit=250W").code == 1
