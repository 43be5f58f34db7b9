"""Small snapshots for the tests of scheduling."""

from datetime import datetime, timezone
from itertools import combinations

from gpuhal import DeviceSnapshot, Health, Link, Snapshot

GIB = 1 << 30


def gpu(n, *, total=80 * GIB, used=0, health="ok", **fields):
    metrics = {}
    if total is not None:
        sizes = {"total": total, "used": used, "free": total - used}
        metrics = {f"memory_{part}_bytes": size for part, size in sizes.items()}
    identity = {
        "id": fields.get("uuid") or f"GPU-{n}",
        "uuid": f"GPU-{n}",
        "index": n,
        "name": "Acme X100",
        "vendor": "acme",
        "pci_address": f"{n + 0x10:02x}:00.0",
    }
    return DeviceSnapshot(**{**identity, **fields}, metrics=metrics, health=Health(health))


def partition(parent, letter, *, total=10 * GIB, profile="1g.10gb"):
    uuid = f"MIG-{parent}{letter}"
    return gpu(parent, uuid=uuid, total=total, parent_id=f"GPU-{parent}", partition_profile=profile)


def machine(devices, direct=None, paths=None):
    """`devices` may be a count. `direct` and `paths` are keyed by pairs of positions."""
    devices = [gpu(n) for n in range(devices)] if isinstance(devices, int) else devices
    links = [
        Link(
            a=devices[a].id,
            b=devices[b].id,
            path=(paths or {}).get((a, b), "system"),
            direct_links=(direct or {}).get((a, b), 0),
        )
        for a, b in combinations(range(len(devices)), 2)
    ]
    moment = datetime(2026, 1, 1, tzinfo=timezone.utc)
    return Snapshot(taken_at=moment, devices=tuple(devices), links=tuple(links))


def indices(devices):
    return [device.index for device in devices]


def ids(devices):
    return [device.id for device in devices]
