import made_up_sysfs
import pytest

import gpuhal
from gpuhal import conformance

GIB = 1 << 30


@pytest.fixture
def root(tmp_path):
    return made_up_sysfs.write(tmp_path / "sys")


@pytest.fixture
def host(root):
    with gpuhal.open(f"amdgpu:{root}") as host:
        yield host


def read_all(device):
    return dict(device.metrics.read(device.metrics.supported()))


def test_it_conforms(root, monkeypatch):
    monkeypatch.setenv("GPUHAL_SYSFS_ROOT", str(root))  # what the rules compare the plugin with
    report = conformance.run(f"amdgpu:{root}")
    assert report.passed, report.to_text()


def test_identity_is_what_the_files_give(host):
    server, desktop = host.devices
    assert (server.info.id, server.info.name) == ("GPU-1a2b3c4d5e6f7081", "Made-up Accelerator")
    assert server.info.device_file == "/dev/dri/renderD128"
    assert (desktop.info.id, desktop.info.name) == ("amdgpu@0000:0a:00.0", None)
    assert host.environment([server]) == {"ROCR_VISIBLE_DEVICES": server.info.uuid}
    assert server.details()["pci_vendor_id"] == 0x1002
    assert host.link(server, desktop).path == "host_bridge"
    assert server.topology.affinity().cpus == set(range(16))


def test_readings_are_in_base_units(host):
    expected = {
        "utilization_ratio": 0.57,
        "temperature_celsius": 48.5,
        "temperature_slowdown_celsius": 100,
        "memory_temperature_celsius": 54,
        "power_watts": 143,
        "power_limit_watts": 300,
        "fan_speed_ratio": 0.25,
        "clock_sm_hertz": 1.7e9,
        "clock_sm_max_hertz": 2.1e9,
        "memory_free_bytes": 15 * GIB,
        "bar1_free_bytes": 240 << 20,
        "pcie_generation_level": 4,
    }
    assert dict(host.devices[1].metrics.read(expected)) == expected


def test_a_card_with_other_sensors_uses_those(host):
    server = host.devices[0]
    found = read_all(server)
    assert (found["temperature_celsius"], found["temperature_slowdown_celsius"]) == (61, 110)
    assert found["power_watts"] == 212
    assert "fan_speed_ratio" not in found
    assert server.memory.error_counts().corrected == 2


@pytest.mark.parametrize(
    ("file", "text", "metric", "reason"),
    [
        ("gpu_busy_percent", "lots", "utilization_ratio", "invalid"),
        ("gpu_busy_percent", "65535", "utilization_ratio", "invalid"),
        ("ras/umc_err_count", "ce", "ecc_corrected_count", "invalid"),
        ("current_link_speed", "Unknown", "pcie_generation_level", "not_supported"),
        ("current_link_width", "0", "pcie_width_lanes", "not_supported"),
        ("pp_dpm_sclk", "", "clock_sm_max_hertz", "not_supported"),
    ],
)
def test_a_file_with_no_value_gives_a_reason(root, host, file, text, metric, reason):
    (root / "bus/pci/devices/0000:03:00.0" / file).write_text(text)
    assert host.devices[0].metrics.read([metric]).missing[metric].reason == reason


@pytest.mark.parametrize("read_before", [False, True])
def test_a_card_that_leaves_fails_alone_and_can_return(root, host, read_before):
    if read_before:
        read_all(host.devices[0])
    folder = (root / "bus/pci/devices/0000:03:00.0").resolve()
    folder.rename(root / "gone")
    assert [device.health().state for device in host.devices] == ["failed", "ok"]
    (root / "gone").rename(folder)
    assert read_all(host.devices[0])["power_watts"] == 212


def test_without_the_driver_it_says_where_it_looked(tmp_path):
    with pytest.raises(gpuhal.PluginError, match=r"no_driver.*drivers/amdgpu"):
        gpuhal.open(f"amdgpu:{tmp_path}")
