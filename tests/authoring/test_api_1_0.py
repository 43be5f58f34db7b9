"""A plugin written for API 1.0 goes on working, unchanged."""

import socket
from pathlib import Path

import pytest

import gpuhal
from gpuhal import conformance
from support.cudart import CudaDevice, Cudart

SOURCE = (Path(__file__).parent / "api_1_0_plugin.py").read_text()
FILES = {"microwatts": 120_000_000, "degrees": 44.5, "local_cpulist": "0", "numa_node": 0}


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "sys"
    (root / "bus/pci/devices").mkdir(parents=True)
    for address in "0000:01:00.0", "0000:02:00.0":
        folder = root / "devices/pci0000:00" / address
        folder.mkdir(parents=True)
        (root / "bus/pci/devices" / address).symlink_to(folder)
        for name, value in FILES.items():
            (folder / name).write_text(f"{value}\n")
    monkeypatch.setenv("GPUHAL_SYSFS_ROOT", str(root))
    return root


@pytest.fixture
def plugin(install_plugin, root):
    return f"{install_plugin('frozen', SOURCE)}:{root}"


@pytest.fixture(params=[False, True], ids=["in-process", "isolated"])
def host(request, plugin):
    with gpuhal.open(plugin, isolated=request.param, writable=True) as host:
        yield host


def test_it_conforms(plugin):
    report = conformance.run(plugin)
    assert report.passed, report.to_text()


def test_its_readings_mean_what_they_did(host):
    device = host.devices[0]
    expected = {
        "power_watts": 120,
        "power_limit_watts": 250,
        "temperature_celsius": 44.5,
        "utilization_ratio": 0.3,
        "clock_sm_hertz": 900e6,
        "sm_active_ratio": 0.25,
        "frozen.late_count": 7,
    }
    rising = ["energy_joules", "frozen.uptime_seconds", "pcie_receive_bytes_per_second"]
    absent = ["fan_speed_ratio", "tensor_active_ratio"]
    sample = device.metrics.read([*expected, *rising, *absent], window_seconds=0.06)
    assert {name: sample[name] for name in expected} == expected
    assert sample["energy_joules"] / 120 == pytest.approx(sample["frozen.uptime_seconds"], abs=1.1)
    assert sample["pcie_receive_bytes_per_second"] > 0
    reasons = {name: missing.reason for name, missing in sample.missing.items()}
    assert reasons == dict.fromkeys(absent, "not_supported")
    assert device.memory.usage() == gpuhal.MemoryUsage(
        total_bytes=16 << 30, used_bytes=2 << 30, free_bytes=13 << 30, reserved_bytes=1 << 30
    )
    assert device.clock.supported_hertz("sm") == (900e6, 1800e6)


def test_its_parts_are_all_reached(host, root):
    first, second = host.devices
    assert "runtime" not in second.capabilities and len(second.capabilities) >= 15
    link = host.link(first, second)
    assert (link.path, link.direct_links) == ("host_bridge", 2)
    assert host.environment([second]) == {"FROZEN_DEVICES": "FROZEN-1", "FROZEN_COUNT": "1"}
    assert [part.info.parent_id for part in second.partitions()] == ["FROZEN-1"]
    assert first.processes()[0].pid == 745
    details = first.details()
    assert (details["frozen.host"], details["frozen.numa_node"]) == (socket.gethostname(), 0)
    assert details.missing["frozen.refused"].reason == "not_supported"

    (root / "xid.0").write_text("13")
    (root / "link-down").touch()
    assert first.events.wait(30).code == 13
    codes = {finding.code for finding in first.health().findings}
    assert codes >= {"xid_13", "link_down", "frozen.dust", "rows_remapped", "ecc_corrected"}
    snapshot = host.snapshot()
    assert gpuhal.Snapshot.from_json(snapshot.to_json()).devices == snapshot.devices


def test_its_settings_are_written_and_restored(host):
    device = host.devices[0]
    changes = {"power_limit_watts": 200, "ecc_mode": False, "frozen.mode": "loud"}
    with device.settings.temporarily(changes):
        assert {name: device.settings.get(name).requested for name in changes} == changes
    assert device.settings.get("ecc_mode") == gpuhal.SettingState(True)
    device.settings.run("clear_ecc_counts")
    assert device.memory.error_counts().corrected == 0


def test_its_runtime_copies(plugin, root, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cudart = Cudart(root, [CudaDevice("0000:01:00.0", "GPU-00")])
    monkeypatch.setenv("FROZEN_CUDART", cudart.path)
    with gpuhal.open(plugin) as host:
        runtime, found = host.devices[0].runtime, bytearray(3)
        buffer = runtime.allocate(3)
        runtime.copy(buffer, b"1.0")
        runtime.copy(found, buffer)
    assert (found, cudart.objects()) == (b"1.0", 0)
