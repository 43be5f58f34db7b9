"""Settings have their effects."""

import pytest

import gpuhal
from support.command import run_gpuhal

MHZ = 10**6


@pytest.fixture
def machine(simulate_gpus):
    machine = simulate_gpus("dgx-h100")
    machine.load(0)
    return machine


@pytest.fixture
def gpu(machine):
    return machine.open(writable=True).devices[0]


def read(device, name):
    return device.metrics.read([name]).require(name)


def test_a_lower_power_limit_lowers_power_and_clocks(gpu):
    full = gpu.clock.current_hertz("sm")
    with gpu.settings.temporarily({"power_limit_watts": 300}):
        assert 285 < read(gpu, "power_watts") <= read(gpu, "power_limit_watts") == 300
        assert gpu.clock.current_hertz("sm") < full
        assert gpu.clock.current_hertz("sm") in gpu.clock.supported_hertz("sm")
        assert gpu.clock.throttle_reasons() == {"power_cap"}
    assert 680 < read(gpu, "power_watts") <= 700


def test_application_clocks_hold_both_clocks(gpu):
    gpu.settings.set("application_clocks_hertz", (1593 * MHZ, 1200 * MHZ))
    assert [gpu.clock.current_hertz(it) // MHZ for it in ("memory", "sm")] == [1593, 1200]
    assert gpu.clock.throttle_reasons() == {"clock_setting"}
    assert read(gpu, "power_watts") < 400
    assert gpu.events.wait(0).kind == "clock"


def test_locked_clocks_bound_an_idle_chip_and_a_busy_one(machine, gpu):
    with gpu.settings.temporarily({"locked_sm_clock_hertz": (600 * MHZ, 900 * MHZ)}):
        assert gpu.clock.current_hertz("sm") == 900 * MHZ
        machine.load(0, 0)
        assert gpu.clock.current_hertz("sm") == 600 * MHZ
        with pytest.raises(gpuhal.NoData):
            gpu.settings.get("locked_sm_clock_hertz")
    assert gpu.clock.current_hertz("sm") == 345 * MHZ
    gpu.settings.set("locked_memory_clock_hertz", (1593 * MHZ, 1593 * MHZ))
    assert gpu.clock.current_hertz("memory") == 1593 * MHZ


def test_ecc_mode_waits_for_a_reset(machine, gpu):
    gpu.settings.set("ecc_mode", False)
    assert gpu.settings.get("ecc_mode") == gpuhal.SettingState(True, False)
    assert [it.code for it in gpu.health().findings] == ["ecc_mode_pending"]
    machine.reset(0)
    assert gpu.settings.get("ecc_mode") == gpuhal.SettingState(False)
    with pytest.raises(gpuhal.NotSupported):
        gpu.memory.error_counts()
    with pytest.raises(gpuhal.NotSupported):
        machine.ecc(0, corrected=1)


def test_compute_mode_admits_or_refuses_processes(machine, gpu):
    gpu.settings.set("compute_mode", "exclusive_process")
    pid = machine.start_process(0)
    with pytest.raises(gpuhal.DriverError, match="exclusive_process"):
        machine.start_process(0)
    machine.end_process(pid)
    gpu.settings.set("compute_mode", "prohibited")
    with pytest.raises(gpuhal.DriverError, match="prohibited"):
        gpu.runtime.allocate(1)


def test_each_action_clears_its_own_counts(machine, gpu):
    machine.ecc(0, corrected=3)
    gpu.settings.run("validate_firmware")
    gpu.settings.run("clear_ecc_counts")
    assert [gpu.memory.error_counts(life).corrected for life in (False, True)] == [0, 3]
    gpu.settings.run("clear_lifetime_ecc_counts")
    assert gpu.memory.error_counts(True).corrected == 0


def test_a_lower_threshold_throttles_sooner(simulate_gpus):
    machine = simulate_gpus("iluvatar-bi150")
    chip = machine.open(writable=True).devices[0]
    machine.overheat(0, 80)
    assert chip.health().state == "ok"
    chip.settings.set("temperature_slowdown_celsius", 75)
    assert read(chip, "temperature_slowdown_celsius") == 75
    assert [it.code for it in chip.health().findings] == ["iluvatar.over_temperature"]
    assert chip.clock.throttle_reasons() == {"other"}


def test_auto_boost_and_every_other_setting_round_trips(simulate_gpus, tmp_path):
    path = tmp_path / "k80.toml"
    path.write_text(f'[[devices]]\nmodel = "k80"\nhas = {list(gpuhal.SETTINGS)}')
    machine = simulate_gpus(path)
    gpu = machine.open(writable=True).devices[0]
    machine.load(0, 0.5)
    assert gpu.clock.current_hertz("sm") == 875 * MHZ
    with gpu.settings.temporarily({"auto_boost": False}):
        assert gpu.clock.current_hertz("sm") == 562 * MHZ
    for name in (name for name in gpuhal.SETTINGS if not name.startswith("locked")):
        choices = gpu.settings.choices(name)
        value = next(it for it in choices.values or [choices.minimum] if it != choices.default)
        gpu.settings.set(name, value)
        assert gpu.settings.get(name).requested == value
        gpu.settings.reset(name)
        assert gpu.settings.get(name) == gpuhal.SettingState(choices.default)


def test_hosts_of_a_profile_are_separate_machines():
    with gpuhal.open("mock", writable=True) as one, gpuhal.open("mock") as other:
        one.devices[0].settings.set("power_limit_watts", 250)
        assert [read(it.devices[0], "power_limit_watts") for it in (one, other)] == [250, 700]


def test_a_command_changes_a_shared_machine(machine, gpu):
    done = run_gpuhal("-p", machine.plugin, "set", "-d", "0", "power_limit_watts=250")
    assert done.returncode == 0, done.stderr
    assert read(gpu, "power_limit_watts") == 250
