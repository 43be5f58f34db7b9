import pytest

import gpuhal
from support.recordings import MIB, SAMPLES, edited, link_between, refusal, replayed, sample, save


@pytest.fixture(params=[False, True], ids=["in-process", "isolated"])
def recent(request):
    with gpuhal.open(f"mock:{SAMPLES}/recent.xml", isolated=request.param) as host:
        yield host


def codes(device):
    return {finding.code for finding in device.health.findings}


def test_values_come_back_in_base_units():
    assert replayed(SAMPLES / "recent.xml").devices[0].metrics == {
        "memory_total_bytes": 81920 * MIB,
        "memory_used_bytes": 4100 * MIB,
        "memory_free_bytes": 77320 * MIB,
        "memory_reserved_bytes": 500 * MIB,
        "utilization_ratio": 0.57,
        "temperature_celsius": 61,
        "power_watts": 412.25,
        "power_instant_watts": 412.25,
        "power_limit_watts": 700,
        "performance_state_level": 2,
        "pcie_generation_level": 4,
        "pcie_max_generation_level": 5,
        "pcie_width_lanes": 16,
        "pcie_max_width_lanes": 16,
        "pcie_receive_bytes_per_second": 300 * 1024,
        "clock_sm_hertz": 1755e6,
        "clock_memory_hertz": 2600e6,
        "clock_sm_max_hertz": 1980e6,
        "throttled_power_seconds": 2.5,
        "ecc_corrected_count": 0,
        "ecc_uncorrected_count": 0,
        "ecc_corrected_lifetime_count": 9,
        "ecc_uncorrected_lifetime_count": 22,
    }


def test_the_ordinary_api_answers(recent):
    device = recent.devices[0]
    info = device.info
    assert (info.id, info.name) == ("GPU-aaaa1111-2222-3333-4444-555566667777", "Sample H1")
    assert (info.vendor, info.simulated, info.driver_version) == ("nvidia", True, "580.10.01")
    assert (str(info.pci_address), info.device_file) == ("0000:3b:00.0", "/dev/nvidia1")
    assert device.memory.usage().used_bytes == 4100 * MIB
    assert device.memory.error_counts(True).uncorrected_by_location == {"sram": 6, "dram": 16}
    assert not device.memory.remapped_rows().pending
    assert device.clock.supported_hertz("sm") == (1755e6, 1980e6)
    assert device.clock.throttle_reasons() == {"power_cap"}
    assert device.health() == gpuhal.Health("ok")
    train = gpuhal.Process(4242, 4096 * MIB, name="/opt/café/train", kind="compute")
    assert device.processes() == (train,)
    details = device.details()
    assert (details["pci_vendor_id"], details["pci_device_id"]) == (0x10DE, 0x2330)
    assert details["firmware_versions"] == {"image": "S100.0001.00.01"}
    assert details["nvidia.temperature_margin_celsius"] == 26
    assert "display_attached" not in details
    assert recent.environment([device])["CUDA_VISIBLE_DEVICES"] == info.uuid
    assert recent.link(0, 1).path == "unknown"
    assert recent.link(0, 1).direct_links is None
    assert "memory.retired_pages" not in device.capabilities
    for absent in (device.memory.retired_pages, device.topology.affinity):
        with pytest.raises(gpuhal.NotSupported):
            absent()


def test_slices_are_there_when_the_parent_may_not_be_read(recent):
    parent = recent.devices[1]
    assert str(parent.info.pci_address) == "10000:00:00.0"
    with pytest.raises(gpuhal.NoPermission, match="Insufficient Permissions"):
        parent.memory.usage()
    first, second = parent.partitions()
    assert [it.memory.usage().total_bytes for it in (first, second)] == [40000 * MIB, 20000 * MIB]
    assert (second.info.parent_id, second.info.uuid) == (parent.info.id, None)
    assert first.details()["nvidia.sm_count"] == 60
    assert (first.processes(), second.processes()) == ((), (gpuhal.Process(777, kind="both"),))
    assert recent.environment([second])["CUDA_VISIBLE_DEVICES"] == f"MIG-{parent.info.uuid}/5/0"


def test_an_early_schema():
    with gpuhal.open(f"mock:{SAMPLES}/early.xml") as host:
        snapshot, memory = host.snapshot(), host.devices[0].memory
        assert memory.error_counts().corrected_by_location == {"dram": 3, "l2_cache": 2}
        assert memory.retired_pages().uncorrected_addresses == (0xABC12,)
        with pytest.raises(gpuhal.DeviceLost):
            host.devices[1].processes()
    worn, lost = snapshot.devices
    assert (worn.metrics["power_watts"], worn.metrics["power_limit_watts"]) == (58.5, 149)
    assert (worn.processes, worn.health.state) == ((), "degraded")
    assert codes(worn) == {
        "ecc_corrected",
        "hardware_slowdown",
        "pages_retired",
        "page_retirement_pending",
    }
    assert (lost.uuid, lost.health.state, codes(lost)) == (None, "failed", {"device_lost"})
    assert link_between(snapshot, 0, 1) == ("same_board", None)
    assert "2 of 4 attached" in snapshot.plugins[0].detail


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("N/A", "not_supported"),
        ("", "not_supported"),
        ("Requested functionality has been deprecated", "not_supported"),
        ("[Insufficient Permissions]", "no_permission"),
        ("Unknown Error", "driver_error"),
        ("GPU requires reset", "device_lost"),
        ("61 F", "invalid"),
        ("61", "invalid"),
        ("nan C", "invalid"),
        ("65535 C", "invalid"),
    ],
)
def test_words_in_place_of_a_value_give_the_reason(tmp_path, words, reason):
    device = replayed(save(tmp_path, edited("recent.xml", "61 C", words))).devices[0]
    assert device.missing["temperature_celsius"] == reason


@pytest.mark.parametrize(
    ("old", "new", "state", "code"),
    [
        ("<dram_uncorrectable>0", "<dram_uncorrectable>1", "failed", "ecc_uncorrected"),
        ("row_failure>No", "row_failure>Yes", "failed", "row_remap_failed"),
        ("row_pending>No", "row_pending>Yes", "degraded", "row_remap_pending"),
        ("slowdown>Not Active", "slowdown>Active", "degraded", "thermal_slowdown"),
        ("action>None", "action>Reboot", "failed", "reboot_required"),
        ("<pending_ecc>Enabled", "<pending_ecc>Disabled", "ok", "ecc_mode_pending"),
    ],
)
def test_health_follows_from_the_report(tmp_path, old, new, state, code):
    device = replayed(save(tmp_path, edited("recent.xml", old, new))).devices[0]
    assert (device.health.state, codes(device)) == (state, {code})


def test_a_slice_fails_with_its_parent(tmp_path):
    parent = replayed(save(tmp_path, edited("recent.xml", "35 C", "GPU is lost"))).devices[1]
    assert [each.health.state for each in parent.partitions] == ["failed", "failed"]


def test_a_count_with_an_unreadable_part_is_absent(tmp_path):
    text = edited("recent.xml", "<dram_uncorrectable>0", "<dram_uncorrectable>Unknown Error")
    device = replayed(save(tmp_path, text)).devices[0]
    assert device.missing["ecc_uncorrected_count"] == "driver_error"


def test_separate_cards_with_one_board_id_are_not_one_board(tmp_path):
    snapshot = replayed(save(tmp_path, sample("early.xml").replace("board>Yes", "board>No")))
    assert snapshot.devices[0].board.id != snapshot.devices[1].board.id
    assert snapshot.links[0].path == "unknown"


def test_masked_uuids_still_give_distinct_devices(tmp_path):
    devices = replayed(save(tmp_path, edited("recent.xml", "GPU-bbbb", "GPU-aaaa"))).devices
    assert devices[0].id != devices[1].id
    assert [device.metrics["temperature_celsius"] for device in devices] == [61, 35]


def test_a_command_line_that_was_not_escaped_stays_text(tmp_path):
    text = edited("recent.xml", "/opt/café/train", "run <in &amp; &x; &\x02")
    assert replayed(save(tmp_path, text)).devices[0].processes[0].name == "run <in & &x; &\ufffd"


def test_entities_are_neither_expanded_nor_fetched(tmp_path):
    outside = save(tmp_path, '<!ENTITY name "from outside">', "outside.dtd")
    body = "<nvidia_smi_log><gpu><product_name>&name;</product_name></gpu></nvidia_smi_log>"
    for declaration in ('"text"', f'SYSTEM "{outside.as_uri()}"'):
        doctype = f"<!DOCTYPE nvidia_smi_log [<!ENTITY name {declaration}>]>"
        assert "entities" in refusal(save(tmp_path, doctype + body))
    doctype = f'<!DOCTYPE nvidia_smi_log SYSTEM "{outside.as_uri()}">\n'
    assert "line 2: it is not valid XML: undefined" in refusal(save(tmp_path, doctype + body))
    assert "namespace" in refusal(save(tmp_path, body.replace("<gpu>", '<gpu xmlns="x">')))


def test_of_several_reports_the_first_is_replayed(tmp_path):
    path = save(tmp_path, sample("recent.xml") + sample("early.xml"))
    assert replayed(path).devices[0].name == "Sample H1"
