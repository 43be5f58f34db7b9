"""Discovery: each plugin ends in one state, and none takes another down."""

import shutil
import subprocess
import sys

import pytest

import gpuhal

PLUGIN = """
import gpuhal
from gpuhal import sdk

@sdk.hookimpl
def gpuhal_describe():
    return sdk.PluginInfo(vendor="acme", api={api})

@sdk.hookimpl
def gpuhal_open():
    {body}
"""

PLAIN_DEVICE = """
import gpuhal
from gpuhal import sdk

class Sampler:
    def read(self):
        return gpuhal.Sample(1.0, {"power_watts": 71500.0, "temperature_celsius": 40})

class Metrics:
    def sampler(self, names):
        return Sampler()

class Device:
    info = gpuhal.DeviceInfo(name="Plain")
    metrics = Metrics()
    def processes(self):
        return [gpuhal.Process("745")]

class Backend:
    def devices(self):
        return [Device()]
    def close(self):
        pass

@sdk.hookimpl
def gpuhal_describe():
    return sdk.PluginInfo(vendor="acme", api=(1, 0))

@sdk.hookimpl
def gpuhal_open():
    return Backend()
"""


def plugin(body="return sdk.BaseBackend([])", api=(1, 0)):
    return PLUGIN.format(api=api, body=body)


CASES = {
    "empty": (plugin(), "no_devices", "sees no device"),
    "absent": (plugin("raise gpuhal.NoDriver('looked for libacme')"), "no_driver", "libacme"),
    "newer": (plugin(api=(1, 7)), "incompatible", "API 1.7, but this gpuhal has API 1.0"),
    "older": (plugin(api=(0, 9)), "incompatible", "upgrade the plugin"),
    "buggy": (plugin("1 / 0"), "failed", "by zero, at site/gpuhal_test_buggy.py:11"),
    "silent": (plugin("pass"), "failed", "gave None"),
    "unimportable": ("import no_such_module", "failed", "no_such_module"),
    "exiting": ("raise SystemExit(4)", "failed", "SystemExit"),
    "hookless": ("", "failed", "gpuhal_describe"),
}


@pytest.mark.parametrize("isolated", [False, True])
def test_every_failure_is_a_state_and_the_rest_goes_on(install_plugin, isolated):
    for name, (source, _, _) in CASES.items():
        install_plugin(name, source)
    install_plugin("plain", PLAIN_DEVICE)
    with gpuhal.open(isolated=isolated) as host:
        status = {each.name: each for each in host.plugins}
        assert "Plain" in [device.info.name for device in host.devices]
        assert not any(device.info.simulated for device in host.devices)
    assert "mock" not in status
    for name, (_, state, detail) in CASES.items():
        assert status[name].state == state
        assert detail in status[name].detail


@pytest.mark.parametrize("isolated", [False, True])
def test_a_named_plugin_that_does_not_start_raises(install_plugin, isolated):
    install_plugin("absent", CASES["absent"][0])
    install_plugin("picky", plugin("raise gpuhal.InputError('a.toml: no such key')"))
    with pytest.raises(gpuhal.PluginError, match="libacme") as raised:
        gpuhal.open("absent", isolated=isolated)
    assert raised.value.status.state == "no_driver"
    with pytest.raises(gpuhal.InputError, match="no such key"):
        gpuhal.open("picky:a.toml", isolated=isolated)
    with pytest.raises(gpuhal.PluginError, match="did you mean 'nvml'"):
        gpuhal.open("nvlm", isolated=isolated)


def test_two_packages_with_one_name_are_both_named(install_plugin):
    install_plugin("acme", plugin(), package="first")
    install_plugin("acme", plugin(), package="second")
    with pytest.raises(gpuhal.PluginError, match=r"first 1\.0 and second 1\.0"):
        gpuhal.open("acme")


def test_the_variable_names_plugins_unless_the_caller_does(toy, monkeypatch):
    monkeypatch.setenv("GPUHAL_PLUGINS", f" {toy} ,,toy")
    with gpuhal.open() as by_variable, gpuhal.open("toy", "toy") as by_name:
        assert (len(by_variable.devices), len(by_name.devices)) == (8, 4)


def test_a_plugin_without_the_sdk_gets_the_same_guards(install_plugin):
    with gpuhal.open(install_plugin("plain", PLAIN_DEVICE)) as host:
        (device,) = host.devices
        assert (device.info.id, device.health().state) == ("plain#0", "unknown")
        sample = device.metrics.read(["power_watts", "temperature_celsius", "energy_joules"])
        assert dict(sample) == {"temperature_celsius": 40}
        assert sample.missing == {"power_watts": "invalid", "energy_joules": "driver_error"}
        with pytest.raises(gpuhal.NotSupported):
            device.memory.usage()
        with pytest.raises(gpuhal.DriverError, match="pid: expected a whole number"):
            device.processes()


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_a_senseless_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout"):
        gpuhal.open("mock", timeout=timeout)


def test_importing_gpuhal_loads_no_vendor_module_pytest_or_table_library():
    code = "import gpuhal, sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gpuhal" in loaded
    heavy = {"pynvml", "gpuhal_nvml", "gpuhal_ixml", "gpuhal_mock", "pytest", "wcwidth"}
    assert not loaded & heavy


def test_reading_entry_points_directly_agrees_with_importlib(install_plugin, tmp_path):
    install_plugin("acme", plugin())
    metadata = tmp_path / "site/gpuhal_test_acme-1.0.dist-info/entry_points.txt"
    metadata.write_text("[other]\nx = y\n\n[gpuhal]\n# note = no\nacme=a.b:c\n two = d\n")
    shutil.copytree(tmp_path / "site", tmp_path / "shadowed")
    shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "site")
    code = (
        "import sys; from gpuhal.host.entry_points import entry_points\n"
        "sys.modules.pop('importlib.metadata', None)\n"
        "sys.path = [it for it in sys.path if 'site' not in it] + sys.argv[1:]\n"
        "direct, slow = entry_points(), 'importlib.metadata' in sys.modules\n"
        "import importlib.metadata\n"
        "print(direct == entry_points(), slow, *(it.target for it in direct), direct[0].package)"
    )
    for places, slow in ((["site", "shadowed"], False), (["zipped.zip"], True)):
        said = subprocess.check_output(
            [sys.executable, "-c", code, *places], cwd=tmp_path, text=True
        )
        assert said == f"True {slow} a.b:c d gpuhal_test_acme 1.0\n"
