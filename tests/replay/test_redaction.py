import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

import gpuhal
from support.recordings import SAMPLES, replayed, sample, save

ORIGINAL = gpuhal.Snapshot.from_json(sample("snapshot.json"))


def test_no_secret_is_left():
    text = ORIGINAL.redacted().to_json().lower()
    secrets = "dddd1111 eeee1111 555566667777 sn0042x node7 example renderer studio srv libacme"
    for secret in secrets.split():
        assert secret in ORIGINAL.to_json().lower()
        assert secret not in text


def test_equal_stays_equal_and_the_rest_is_kept():
    snapshot = ORIGINAL.redacted()
    first, second, lost = snapshot.devices
    (part,) = first.partitions
    assert first.id == first.uuid == part.parent_id == snapshot.links[0].a
    assert (first.id[:4], part.id[:4]) == ("GPU-", "MIG-")
    assert (first.serial, first.board) == (second.serial, second.board)
    assert first.missing["power_watts"].detail == f"denied for {first.serial}"
    assert first.processes[0] == part.processes[0]
    name = first.processes[0].name
    assert first.health.findings[0].message == f"{name} lost its link to {first.uuid[4:]}"
    assert (second.id, lost) == ("acme@0000:3c:00.0", ORIGINAL.devices[2])
    assert (first.metrics, first.device_file) == (ORIGINAL.devices[0].metrics, "/dev/acme0")


@pytest.mark.parametrize("name", ["snapshot.json", "recent.xml"])
def test_the_result_replays(tmp_path, name):
    redacted = replayed(SAMPLES / name).redacted()
    again = replayed(save(tmp_path, redacted.to_json()))
    assert (again.devices, again.links) == (redacted.devices, redacted.links)


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        (
            "tried /opt/a/lib.so, ~/lib.so and /opt/a/lib.so.",
            "tried <path-1>, <path-2> and <path-1>.",
        ),
        (r"C:\Users\Lab User\lib.dll: not found", "<path-1>: not found"),
        ("from '/srv/my big node.xml' at noon", "from '<path-1>' at noon"),
        ("from rack4.toml (lib/own.so)", "from <path-1> (<path-2>)"),
        ("N/A at 3 KB/s; libixml.so is absent", "N/A at 3 KB/s; libixml.so is absent"),
        (
            "peer GPU-12345678-1234-1234-1234-123456789abc",
            "peer GPU-00000003-0000-0000-0000-000000000000",
        ),
    ],
)
def test_text(detail, expected):
    plugins = (gpuhal.PluginStatus("acme", gpuhal.PluginState.READY, detail),)
    assert evolve(ORIGINAL, plugins=plugins).redacted().plugins[0].detail == expected


secrets = st.uuids().map(str) | st.text("qwz789", min_size=8, max_size=16)


@given(
    values=st.lists(secrets, min_size=1, max_size=5, unique=True),
    form=st.sampled_from(["{}", "GPU-{}", "MIG-GPU-{}/1/0"]),
    has_uuid=st.booleans(),
)
def test_any_id_goes_and_stays_distinct(values, form, has_uuid):
    devices = tuple(
        gpuhal.DeviceSnapshot(
            id=(id_ := form.format(value)),
            uuid=id_ if has_uuid else None,
            missing={"power_watts": gpuhal.Missing("timeout", f"{id_}: stuck")},
        )
        for value in values
    )
    redacted = evolve(ORIGINAL, devices=devices, links=()).redacted()
    assert len({device.id for device in redacted.devices}) == len(values)
    assert not [value for value in values if value in redacted.to_json()]
