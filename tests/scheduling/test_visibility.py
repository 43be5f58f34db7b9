import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuhal
from gpuhal.scheduling import visible_devices
from support.machines import gpu, ids, indices, machine, partition

UUIDS = ["GPU-5c1e77aa", "GPU-0d2f88bb", "GPU-9e3a99cc", "GPU-9e4b00dd"]
FOUR = machine([gpu(n, uuid=uuid) for n, uuid in enumerate(UUIDS)])
SPLIT = machine([gpu(0, partitions=(partition(0, "a"), partition(0, "b"))), gpu(1)])


@pytest.mark.parametrize(
    ("value", "visible"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("3,0", [3, 0]),
        ("1,-1,2", [1]),
        ("2,7,0", [2]),
        ("none", []),
        ("0,,1", [0]),
        ("0, +2", [0, 2]),
        ("1x,2y", [1, 2]),
        ("0-2", [0]),
        ("0,1,0", []),
        ("0,9,0", [0]),
        ("1," + "9" * 5000, [1]),
        ("GPU-5c1e77aa", [0]),
        ("GPU-5c1e", [0]),
        ("GPU-5c1e,GPU-", [0]),
        ("GPU-5c1e,GPU-9e,GPU-0d", [0]),
        ("GPU-5c1e,GPU-ffff,GPU-0d", [0]),
        ("GPU-5c1e,GPU-5c", []),
        ("GPU-5c1e,1", [0]),
        ("1,GPU-5c1e", [1]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_cudas_rules(value, visible):
    found = visible_devices(FOUR, value)
    assert (indices(found), found.certain) == (visible, True)


def test_field_failure_18_uuids_are_understood_and_their_order_is_kept(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with gpuhal.open("mock:dgx-h100") as host:
        uuids = sorted((device.info.uuid for device in host.devices[:3]), reverse=True)
        assert ids(visible_devices(host, ",".join(uuids))) == uuids
        assert len(host.devices) == 8


@pytest.mark.parametrize(
    ("value", "visible", "certain"),
    [
        ("MIG-0b", ["MIG-0b"], True),
        ("GPU-1", ["GPU-1"], True),
        ("MIG-0b,MIG-0a", ["MIG-0b"], False),
        ("GPU-1,MIG-0a", ["MIG-0a"], False),
        ("GPU-0", ["MIG-0a"], False),
        ("0", ["MIG-0a"], False),
        ("MIG-GPU-0/1/0", [], False),
    ],
)
def test_only_one_partition_is_visible(value, visible, certain):
    found = visible_devices(SPLIT, value)
    assert (ids(found), found.certain) == (visible, certain)


def test_the_older_form_of_a_partitions_name_is_resolved_on_a_live_host(tmp_path):
    slices = "".join(
        f"<mig_device><index>{n}</index><gpu_instance_id>{instance}</gpu_instance_id>"
        "<compute_instance_id>0</compute_instance_id></mig_device>"
        for n, instance in enumerate((3, 9))
    )
    (path := tmp_path / "smi.xml").write_text(
        '<nvidia_smi_log><gpu id="00000000:3B:00.0"><product_name>A100</product_name>'
        f"<uuid>GPU-5c1e</uuid><mig_devices>{slices}</mig_devices></gpu></nvidia_smi_log>"
    )
    with gpuhal.open(f"mock:{path}") as host:
        found = visible_devices(host, "MIG-GPU-5c/9/0")
        assert (ids(found), found.certain) == ([host.devices[0].partitions()[1].info.id], True)


def test_numbers_count_in_pci_order_and_are_in_doubt_among_different_models():
    snapshot = machine([gpu(0, pci_address="81:00.0"), gpu(1, name="Acme X9")])
    assert "CUDA_DEVICE_ORDER" in visible_devices(snapshot, "0").doubt
    found = visible_devices(snapshot, "0", order="PCI_BUS_ID")
    assert (indices(found), found.certain) == ([1], True)
    assert visible_devices(snapshot, "GPU-0").certain
    with pytest.raises(ValueError, match="CUDA_DEVICE_ORDER"):
        visible_devices(snapshot, "0", order="bus")


@pytest.mark.parametrize(
    ("odd", "value"),
    [
        ({"vendor": "other"}, "0"),
        ({"health": "failed"}, "0"),
        ({"pci_address": None}, "0"),
        ({"uuid": None}, "GPU-7"),
    ],
)
def test_it_says_when_it_cannot_be_sure(odd, value):
    assert not visible_devices(machine([gpu(0, **odd), gpu(1)]), value, order="PCI_BUS_ID").certain


def test_each_vendor_counts_its_own():
    found = visible_devices(machine([gpu(0), gpu(1, vendor="other")]), "0", vendor="other")
    assert (indices(found), found.certain) == ([1], True)


@given(st.lists(st.sampled_from(["0", "1", "-", " ", ",", "GPU-", "MIG-", "/", "a", "²"])))
def test_any_text_gives_distinct_devices(parts):
    found = ids(visible_devices(SPLIT, "".join(parts)))
    assert len(found) == len(set(found))
