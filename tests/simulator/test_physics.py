"""Load, power, heat, throttling and energy hang together."""

import itertools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuhal
from gpuhal_mock import Simulation

VITALS = ["power_watts", "temperature_celsius", "energy_joules", "clock_sm_hertz"]


def read(device, name):
    return device.metrics.read([name]).require(name)


def test_load_raises_power_then_heat_then_throttling(simulate_gpus):
    machine = simulate_gpus("laptop")
    (gpu,) = machine.open().devices
    idle = gpu.metrics.read(VITALS)
    assert gpu.clock.throttle_reasons() == {"idle"}

    machine.load(0)
    busy = gpu.metrics.read(VITALS)
    assert busy["power_watts"] > 75 > 5 > idle["power_watts"]
    assert busy["temperature_celsius"] == idle["temperature_celsius"]

    machine.advance(10)
    assert idle["temperature_celsius"] < read(gpu, "temperature_celsius") < 87
    assert gpu.clock.throttle_reasons() == {"power_cap"}

    machine.advance(100)
    hot = gpu.metrics.read(VITALS)
    assert hot["temperature_celsius"] == 87
    assert hot["clock_sm_hertz"] < busy["clock_sm_hertz"]
    assert hot["power_watts"] < busy["power_watts"]
    assert gpu.clock.throttle_reasons() == {"software_thermal"}
    assert gpu.health().state == "degraded"
    throttled = read(gpu, "throttled_thermal_seconds"), read(gpu, "throttled_power_seconds")
    assert min(throttled) > 10
    assert sum(throttled) == pytest.approx(110)

    machine.load(0, 0)
    machine.advance(600)
    assert read(gpu, "temperature_celsius") == idle["temperature_celsius"]
    assert gpu.health().state == "ok"


def test_a_server_throttles_only_in_hot_air(simulate_gpus, tmp_path):
    path = tmp_path / "hot.toml"
    path.write_text('base = "dgx-h100"\nambient_celsius = 50')
    for profile, reason in (("dgx-h100", "power_cap"), (path, "software_thermal")):
        machine = simulate_gpus(profile)
        machine.load("all")
        machine.advance(3600)
        assert {it.throttle_reasons for it in machine.open().snapshot().devices} == {
            frozenset([reason])
        }


def test_energy_is_the_integral_of_power_through_throttling(simulate_gpus):
    machine = simulate_gpus("laptop")
    (gpu,) = machine.open().devices
    machine.load(0)
    samples = []
    for _ in range(120):
        samples.append(gpu.metrics.read(VITALS))
        machine.advance(0.5)
    steps = [
        (a["power_watts"], b["power_watts"], (b["energy_joules"] - a["energy_joules"]) / 0.5)
        for a, b in itertools.pairwise(samples)
    ]
    assert sum(before != after for before, after, _ in steps) == 1
    assert all(after - 1e-6 <= mean <= before + 1e-6 for before, after, mean in steps)


ACTS = {
    "load": lambda machine, x: machine.load(0, x),
    "burst": lambda machine, x: machine.load(0, seconds=1 + 100 * x),
    "overheat": lambda machine, x: machine.overheat(0, 60 + 39 * x, seconds=20),
    "brake": lambda machine, x: machine.power_brake(0, seconds=1 + 30 * x),
    "recover": lambda machine, x: machine.recover(),
}


@given(st.lists(st.tuples(st.sampled_from(list(ACTS)), st.floats(0, 1), st.floats(0, 50))))
def test_values_do_not_depend_on_how_often_they_are_read(story):
    with Simulation("laptop") as machine:
        (watched,), (ignored,) = machine.open().devices, machine.open().devices
        energy = read(watched, "energy_joules")
        for act, amount, seconds in story:
            ACTS[act](machine, amount)
            for _ in range(2):
                machine.advance(seconds)
                sample = watched.metrics.read(VITALS)
                assert 0 <= sample["energy_joules"] - energy <= 80 * seconds + 1e-6
                assert sample["temperature_celsius"] < 100
                energy = sample["energy_joules"]
        assert dict(watched.metrics.read(VITALS)) == dict(ignored.metrics.read(VITALS))


def test_each_sampler_has_its_own_baseline_for_rates(simulate_gpus):
    machine = simulate_gpus("dgx-h100")
    metrics, name = machine.open().devices[0].metrics, "tensor_active_ratio"
    with metrics.sampler([name]) as often, metrics.sampler([name]) as seldom:
        assert often.read().missing[name] == seldom.read().missing[name] == "no_data"
        machine.advance(3)
        assert often.read()[name] == 0
        assert often.read().missing[name] == "no_data"
        machine.load(0)
        machine.advance(1)
        busy = often.read()[name]
        assert busy > 0.8
        assert seldom.read()[name] == pytest.approx(busy / 4)


def test_a_timed_load_gives_way_to_the_one_before(simulate_gpus):
    machine = simulate_gpus("dgx-h100")
    gpu = machine.open().devices[0]
    machine.load(gpu, 0.25)
    machine.load(gpu, 0.75, seconds=5)
    assert read(gpu, "utilization_ratio") == 0.75
    machine.advance(5)
    assert read(gpu, "utilization_ratio") == 0.25


def test_samples_carry_the_simulated_time(simulate_gpus):
    machine = simulate_gpus("laptop")
    (gpu,) = machine.open().devices
    start = gpu.metrics.read(VITALS).time
    machine.advance(86400)
    assert machine.elapsed_seconds == 86400
    assert gpu.metrics.read(VITALS).time - start == pytest.approx(86400, abs=1e-3)


def test_real_time_passes_by_itself(simulate_gpus):
    for plugin in ("mock:dgx-h100", simulate_gpus("dgx-h100", real_time=True).plugin):
        with gpuhal.open(plugin) as host:
            first = host.devices[0].metrics.read(VITALS)
            time.sleep(0.05)
            second = host.devices[0].metrics.read(VITALS)
        assert second["energy_joules"] - first["energy_joules"] >= 0.05 * first["power_watts"]


def test_the_seed_decides_identity_and_variation(simulate_gpus):
    def machine(seed):
        devices = simulate_gpus("dgx-h100", seed=seed).open().snapshot().devices
        return {device.id: device.metrics["power_watts"] for device in devices}

    assert machine(5) == machine(5)
    assert not machine(5).keys() & machine(6).keys()
    assert len(set(machine(5).values())) > 1
