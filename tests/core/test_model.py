import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuhal
from gpuhal import PciAddress, Snapshot


@pytest.mark.parametrize(
    "text",
    ["0000:3B:00.0", "00000000:3b:00.0", "3b:00.0", "003b:00.0", "00003b:00.0", " 0:3b:0.0\n"],
)
def test_every_usual_spelling_of_an_address(text):
    assert PciAddress.parse(text) == PciAddress(0, 0x3B, 0, 0)
    assert str(PciAddress.parse(text)) == "0000:3b:00.0"


@pytest.mark.parametrize(
    "junk",
    [
        *("", "3b", "0000:3b:00", "x0000:3b:00.0", "0000:3b:00.0x", "0000:3b:ff.0", "3b:00.8"),
        *("13b:00.0", "100000000:3b:00.0", "0000:3b:00.0,0000:3c:00.0", "\u0663b:00.0", None),
    ],
)
def test_junk_is_not_an_address(junk):
    with pytest.raises(ValueError, match="PCI address"):
        PciAddress.parse(junk)


@given(st.integers(0, 2**32 - 1), st.integers(0, 255), st.integers(0, 31), st.integers(0, 7))
def test_a_wide_domain_is_kept_whole(domain, bus, device, function):
    address = PciAddress.parse(f"{domain:08X}:{bus:02X}:{device:02X}.{function}")
    assert address == PciAddress(domain, bus, device, function) == PciAddress.parse(str(address))


def test_a_metrics_name_must_carry_its_unit():
    assert gpuhal.MetricSpec("acme.flow_bytes_per_second", "Flow.").unit == "bytes_per_second"
    with pytest.raises(ValueError, match="must end in its unit"):
        gpuhal.MetricSpec("acme.power_mw", "Power.")


def test_errors_name_device_call_and_code_and_pickle():
    error = pickle.loads(pickle.dumps(gpuhal.DeviceLost("gone", device="A", call="read", code=15)))
    assert (type(error), str(error)) == (gpuhal.DeviceLost, "A: gone (read returned 15)")


def test_a_missing_value_is_never_a_number():
    sample = gpuhal.Sample(0, {}, {"power_watts": gpuhal.Missing("no_permission", "ask root")})
    assert sample.get("power_watts") is None
    with pytest.raises(KeyError, match="no_permission"):
        sample["power_watts"]
    with pytest.raises(gpuhal.NoPermission, match="ask root"):
        sample.require("power_watts")


@pytest.mark.parametrize(
    ("xid", "state"),
    [(13, "ok"), (31, "ok"), (43, "ok"), (94, "ok"), (74, "degraded"), (9999, "degraded")]
    + [(xid, "failed") for xid in (48, 64, 79, 95, 119)],
)
def test_only_the_hardwares_own_xids_fail_it(xid, state):
    assert gpuhal.Health.of([gpuhal.Finding.standard(f"xid_{xid}")]).state == state


def document(**device):
    return json.dumps({"format": 1, "taken_at": "2026-01-02T03:04:05Z", "devices": [device]})


def test_a_reader_tolerates_keys_and_values_from_the_future():
    text = document(
        id="A",
        colour="green",
        health={"state": "resting", "findings": []},
        missing={"power_watts": {"reason": "asleep", "detail": "zz", "more": 1}},
        metrics={"acme.new_ratio": 0.5},
    )
    (device,) = Snapshot.from_json(text).devices
    assert (device.health.state, device.metrics) == ("unknown", {"acme.new_ratio": 0.5})
    assert device.missing["power_watts"] == gpuhal.Missing("driver_error", "zz")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document(id="A")[:-5], "not a whole JSON document"),
        ("[" * 100_000, "not a whole JSON document"),
        ("[]", "not a gpuhal snapshot"),
        ('{"format": 2}', "format 2.*upgrade"),
        ('{"format": 1}', '"taken_at" is missing'),
        (document(metrics={"power_watts": "N/A"}), r"devices\[0\].metrics.power_watts: expected a"),
        (document(metrics={"power_watts": float("nan")}), "expected a number"),
        (document(pci_address="junk"), "pci_address: 'junk' is not"),
    ],
    ids=range(8),
)
def test_a_bad_snapshot_names_its_fault(text, cause):
    with pytest.raises(gpuhal.InputError, match=cause):
        Snapshot.from_json(text)
