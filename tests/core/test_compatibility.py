"""The two promises. Never change a stored file or a pinned line to make these pass."""

import json
import subprocess
import sys
from pathlib import Path

import gpuhal

HERE = Path(__file__).parent
FORMAT_1 = HERE / "snapshot-format-1.json"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    now = set(
        subprocess.check_output([sys.executable, HERE / "public_api.py"], text=True).split("\n")
    )
    pinned = set((HERE / "public_api.txt").read_text().split("\n"))
    assert not sorted(pinned - now), "gone or changed: programs that use these must keep working"
    assert not sorted(now - pinned), "new: make it private, or pin it with tests/core/public_api.py"


def assert_within(stored, read):
    if isinstance(stored, dict):
        for key in stored:
            assert_within(stored[key], read[key])
    elif isinstance(stored, list):
        for pair in zip(stored, read, strict=True):
            assert_within(*pair)
    else:
        assert stored == read


def test_a_format_1_snapshot_opens_whole():
    stored = json.loads(FORMAT_1.read_text())
    assert stored.pop("format") == 1
    assert_within(stored, json.loads(gpuhal.Snapshot.from_json(FORMAT_1.read_text()).to_json()))


def test_a_format_1_snapshot_replays():
    stored = json.loads(FORMAT_1.read_text())
    with gpuhal.open(f"mock:{FORMAT_1}") as host:
        again = json.loads(host.snapshot().to_json())
    assert_within(stored["links"], again["links"])
    for key in ("id", "metrics", "missing", "health", "processes", "affinity", "board"):
        assert_within(*([device[key] for device in it["devices"]] for it in (stored, again)))
