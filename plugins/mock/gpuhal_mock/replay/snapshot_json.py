"""Reads what `gpuhal snapshot` prints."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from typing import Any

from gpuhal import DeviceSnapshot, InputError, Link, Snapshot
from gpuhal_mock.replay.recording import MOST_CPUS, RecordedDevice, Recording, check_device_count
from gpuhal_mock.replay.text import line_at

_LARGEST_NUMBER = 1e300
_UNFINISHED_VALUE = re.compile(r'"[^\n]*|[\w.+\\-]*')


def parse(text: str, start: int) -> Recording:
    data, end = _document(text, start)
    devices = data.get("devices")
    if isinstance(devices, list):  # before the slow part, so that a refusal is quick
        lists = (each.get("partitions") for each in devices if isinstance(each, dict))
        check_device_count(len(devices) + sum(len(it) for it in lists if isinstance(it, list)))
    snapshot = Snapshot.from_json(text[start:end])
    _check([each for device in snapshot.devices for each in (device, *device.partitions)])
    for n, link in enumerate(snapshot.links):
        if (link.direct_links or 0) < 0:
            raise InputError(f"snapshot.links[{n}].direct_links: expected 0 or more, or null")
    ids = [device.id for device in snapshot.devices]
    links = {(link.b, link.a): link for link in snapshot.links}
    links |= {(link.a, link.b): link for link in snapshot.links}
    return Recording(
        kind="a snapshot",
        devices=tuple(map(_recorded, snapshot.devices)),
        link=lambda a, b: links.get((ids[a], ids[b])) or Link(),
        versions={
            f"recorded {plugin.name} {name}": version
            for plugin in snapshot.plugins
            if plugin.name != "mock"
            for name, version in plugin.versions.items()
        },
        notes=(f"taken at {snapshot.taken_at.isoformat()}",),
    )


def _document(text: str, start: int) -> tuple[dict[str, Any], int]:
    """The first JSON object and where it ends. A prompt may follow it."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{", start))
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        unclosed = not text.rstrip().endswith("}") or error.msg.startswith("Unterminated")
        if not rest or (unclosed and _UNFINISHED_VALUE.fullmatch(rest)):
            raise InputError(f"it is truncated: the JSON stops at line {error.lineno}") from None
        raise InputError(f"line {error.lineno}: it is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        where = f"the JSON from line {line_at(text, start)}"
        raise InputError(f"{where} is nested too deeply or has too long a number") from None


def _check(devices: list[DeviceSnapshot]) -> None:
    for id_, count in Counter(device.id for device in devices if device.id).items():
        if count > 1:
            raise InputError(f"{count} devices have the id {reprlib.repr(id_)}")
    for device in devices:
        who = f"device {reprlib.repr(device.id)}"
        for name, value in device.metrics.items():
            if abs(value) > _LARGEST_NUMBER:
                raise InputError(f"{who}: {reprlib.repr(name)} is too large to be a reading")
        if any((process.memory_bytes or 0) < 0 for process in device.processes or ()):
            raise InputError(f"{who}: a process's memory_bytes is 0 or more, or null")
        if device.affinity and not all(0 <= cpu < MOST_CPUS for cpu in device.affinity.cpus):
            raise InputError(f"{who}: a CPU's number is not from 0 to {MOST_CPUS - 1}")


def _recorded(device: DeviceSnapshot) -> RecordedDevice:
    slices = tuple(RecordedDevice(snapshot=each, judged=True) for each in device.partitions)
    details = {"partition_mode": True} if device.partitioned else {}
    return RecordedDevice(snapshot=device, judged=True, partitions=slices, details=details)
