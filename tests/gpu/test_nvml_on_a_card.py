"""The nvml plugin on the machine's first GPU. It only reads, and runs work on the card."""

import contextlib
import json
import re
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

import gpuhal
from support.waiting import until

pytestmark = pytest.mark.gpu

MATRIX_PRODUCT = """
import torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(a @ a).sum().item()
print("running", flush=True)
while True:
    for _ in range(200):
        a @ a
    torch.cuda.synchronize()
"""

UNITS = {"MiB": 2**20, "MHz": 1e6, "%": 0.01}
MIB, STEP = 2**20, 0.011

# A metric, its path in nvidia-smi's report, and how far apart the two may be.
FIELDS = [
    *(
        (f"memory_{part}_bytes", f"fb_memory_usage/{part}", MIB)
        for part in ("total", "used", "free", "reserved")
    ),
    *((f"bar1_{it}_bytes", f"bar1_memory_usage/{it}", MIB) for it in ("total", "used", "free")),
    ("utilization_ratio", "utilization/gpu_util", 5 * STEP),
    ("memory_utilization_ratio", "utilization/memory_util", 10 * STEP),
    ("encoder_utilization_ratio", "utilization/encoder_util", STEP),
    ("decoder_utilization_ratio", "utilization/decoder_util", STEP),
    ("temperature_celsius", "temperature/gpu_temp", 2),
    ("memory_temperature_celsius", "temperature/memory_temp", 2),
    ("fan_speed_ratio", "fan_speed", 2 * STEP),
    ("power_watts", "gpu_power_readings/average_power_draw", 25),
    ("power_limit_watts", "gpu_power_readings/current_power_limit", 0),
    *(
        (f"power_limit_{which}_watts", f"gpu_power_readings/{which}_power_limit", 0)
        for which in ("default", "min", "max")
    ),
    ("performance_state_level", "performance_state", 0),
    *(
        field
        for domain in ("graphics", "sm", "memory", "video")
        for tag in [f"{domain.removesuffix('ory')}_clock"]
        for field in (
            (f"clock_{domain}_hertz", f"clocks/{tag}", 0 if domain == "memory" else 150e6),
            (f"clock_{domain}_max_hertz", f"max_clocks/{tag}", 0),
        )
    ),
    ("pcie_generation_level", ".//pcie_gen/current_link_gen", 0),
    ("pcie_max_generation_level", ".//pcie_gen/max_link_gen", 0),
    ("pcie_width_lanes", ".//link_widths/current_link_width", 0),
    ("pcie_max_width_lanes", ".//link_widths/max_link_width", 0),
    ("pcie_replays_count", "pci/replay_counter", 0),
    ("encoder_sessions_count", "encoder_stats/session_count", 0),
    ("throttled_power_seconds", ".//clocks_event_reasons_counters_sw_power_cap", 1),
]


@pytest.fixture(scope="module")
def host():
    with gpuhal.open("nvml") as opened:
        yield opened


@pytest.fixture(scope="module")
def device(host):
    return host.devices[0]


@contextlib.contextmanager
def matrix_product(host, device):
    confined = [f"{name}={value}" for name, value in host.environment([device]).items()]
    command = ["env", *confined, sys.executable, "-c", MATRIX_PRODUCT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "running\n"
            time.sleep(2)  # the driver's averages span a second
            yield
        finally:
            job.kill()


@pytest.fixture(scope="module", params=["idle", "loaded"])
def busy(request, host, device):
    if request.param == "idle":
        until(lambda: device.metrics.read(["utilization_ratio"])["utilization_ratio"] == 0)
        yield False
    else:
        with matrix_product(host, device):
            yield True


def report(device):
    command = ["nvidia-smi", "-q", "-x", "-i", device.info.uuid]
    return ElementTree.fromstring(subprocess.check_output(command))


def number(gpu, path):
    text = gpu.findtext(path)
    assert text is not None, f"nvidia-smi has no {path}"
    match = re.fullmatch(r"P?([\d.]+) ?(\S*)", text.strip())
    return match and float(match[1]) * (UNITS | {"us": 1e-6}).get(match[2], 1)


def test_a_snapshot_agrees_with_nvidia_smi(host, device, busy):
    names = [name for name, _, _ in FIELDS]
    before = host.snapshot(names).devices[0]
    whole = report(device)
    after = host.snapshot(names).devices[0]
    gpu, differences = whole.find("gpu"), {}
    for name, path, slack in FIELDS:
        theirs, ours = number(gpu, path), [it.metrics.get(name) for it in (before, after)]
        if theirs is None or None in ours:
            agree = theirs is None and after.missing.get(name) == "not_supported"
        else:
            agree = min(ours) - slack <= theirs <= max(ours) + slack
        if not agree:
            differences[name] = ours, theirs
    assert differences == {}

    assert (after.uuid, after.name) == (gpu.findtext("uuid"), gpu.findtext("product_name"))
    assert (after.serial or "N/A") == gpu.findtext("serial")
    assert after.pci_address == gpuhal.PciAddress.parse(gpu.get("id"))
    assert after.driver_version == whole.findtext("driver_version")
    assert after.device_file == f"/dev/nvidia{gpu.findtext('minor_number')}"
    assert after.health.state == "ok"
    assert (after.metrics["utilization_ratio"] > 0.9) is busy

    listed = {int(it.findtext("pid")): number(it, "used_memory") for it in gpu.iter("process_info")}
    ours = {process.pid: process.memory_bytes for process in after.processes}
    assert ours == pytest.approx(listed, abs=MIB)
    assert ours or not busy
    capped = gpu.findtext(".//clocks_event_reason_sw_power_cap") == "Active"
    assert capped in {"power_cap" in it.throttle_reasons for it in (before, after)}


def test_tensor_activity_follows_a_matrix_product(device, busy):
    sample = device.metrics.read(["tensor_active_ratio", "sm_active_ratio"], window_seconds=1)
    print(sample)
    assert len(sample) == 2
    assert min(sample.values()) > 0.8 if busy else max(sample.values()) < 0.01


def test_every_metric_is_a_value_or_is_not_supported(device, busy):
    sample = device.metrics.read(gpuhal.METRICS, window_seconds=0.3)
    odd = {name: why for name, why in sample.missing.items() if why != "not_supported"}
    assert odd == {}
    assert set(sample) == device.metrics.supported()


def test_facts_and_settings_agree_with_nvidia_smi(device):
    whole, facts, get = report(device), device.details(), device.settings.get
    gpu = whole.find("gpu")
    assert facts["cuda_version"] == whole.findtext("cuda_version")
    for name, path in {
        "architecture": "product_architecture",
        "brand": "product_brand",
        "vbios_version": "vbios_version",
        "board_part_number": "board_part_number",
    }.items():
        assert facts[name].lower() == gpu.findtext(path).lower()
    assert facts["firmware_versions"]["image"] == gpu.findtext("inforom_version/img_version")
    both_ids = facts["pci_device_id"] << 16 | facts["pci_vendor_id"]
    assert both_ids == int(gpu.findtext("pci/pci_device_id"), 16)
    assert get("compute_mode").current == gpu.findtext("compute_mode").lower()
    assert get("ecc_mode").current is (gpu.findtext("ecc_mode/current_ecc") == "Enabled")
    assert get("persistence_mode").current is (gpu.findtext("persistence_mode") == "Enabled")
    memory_clocks = sorted(number(it, "value") for it in gpu.iter("supported_mem_clock"))
    assert list(device.clock.supported_hertz("memory")) == memory_clocks
    assert device.memory.remapped_rows().corrected == number(gpu, ".//remapped_row_corr")
    by_location = device.memory.error_counts().corrected_by_location
    assert by_location["dram"] == number(gpu, "ecc_errors/volatile/dram_correctable")


def test_every_other_read_is_a_value_or_a_typed_reason(device):
    clock, memory, settings = device.clock, device.memory, device.settings
    reads = [
        *(
            (read, domain)
            for read in (clock.current_hertz, clock.max_hertz, clock.supported_hertz)
            for domain in gpuhal.ClockDomain
        ),
        *((read, name) for read in (settings.get, settings.choices) for name in gpuhal.SETTINGS),
        (memory.error_counts, True),
        (device.events.wait, 0.05),
        (device.topology.peer_access, device),
        *((read,) for read in (memory.usage, memory.retired_pages, memory.remapped_rows)),
        *((read,) for read in (device.topology.affinity, device.topology.board)),
        *((read,) for read in (device.partitions, device.events.supported, settings.actions)),
    ]
    faults = []
    for read, *arguments in reads:
        try:
            read(*arguments)
        except (gpuhal.NotSupported, gpuhal.NoData, gpuhal.NoPermission):
            continue
        except gpuhal.GpuHalError as error:
            faults.append(f"{read.__name__}{arguments}: {error}")
    assert faults == []
    facts = device.details()
    assert {name: why for name, why in facts.missing.items() if why != "not_supported"} == {}
    assert json.loads(json.dumps(dict(facts))) == dict(facts)


def test_it_outlives_a_neighbours_spare_shutdown():
    program = """
import ctypes, time, gpuhal
with gpuhal.open("nvml") as host:
    device = host.devices[0]
    with device.metrics.sampler(["power_watts", "sm_active_ratio"]) as sampler:
        sampler.read()
        assert ctypes.CDLL("libnvidia-ml.so.1").nvmlShutdown() == 0
        assert sampler.read()["power_watts"] > 0
        device.events.wait(0.2)
        sampler.read()
        time.sleep(0.2)
        sampler.read().require("sm_active_ratio")
    assert device.health().state == "ok"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
