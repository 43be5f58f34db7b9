"""Made-up nodes for the integrations' tests."""

import itertools
from datetime import datetime, timezone

from attrs import evolve

import gpuhal

LOST = gpuhal.Health.of([gpuhal.Finding.standard("device_lost")])


def machine(count=4, *, linked=(), tag="a", changes=None, **common):
    """A snapshot with four direct links for each pair in `linked`.

    The first half of the devices is on CPUs 0-3 and 8-11, and the rest on 4-7 and 12-15.
    `changes` maps a position to that device's own fields; `metrics` there adds to the others.
    """
    devices = []
    for n in range(count):
        socket = n * 2 // count
        device = gpuhal.DeviceSnapshot(
            id=f"GPU-{tag}{n}",
            uuid=f"GPU-{tag}{n}",
            name="Iluvatar BI-V150",
            vendor="iluvatar",
            plugin="ixml",
            index=n,
            pci_address=f"0000:{0x10 + n:02x}:00.0",
            driver_version="4.2.0",
            device_file=f"/dev/iluvatar{n}",
            health=gpuhal.Health("ok"),
            processes=(),
            affinity=gpuhal.Affinity(
                cpus={socket * 4 + core + thread for core in range(4) for thread in (0, 8)},
                numa_node=socket,
            ),
            metrics={
                "memory_total_bytes": 32 << 30,
                "memory_free_bytes": 32 << 30,
                "memory_used_bytes": 0,
                "pcie_width_lanes": 16,
            },
        )
        own = {**common, **(changes or {}).get(n, {})}
        devices.append(
            evolve(device, **{**own, "metrics": {**device.metrics, **own.get("metrics", {})}})
        )
    links = tuple(
        gpuhal.Link(
            a=devices[a].id,
            b=devices[b].id,
            path=gpuhal.LinkPath("numa_node" if a * 2 // count == b * 2 // count else "system"),
            direct_links=4 * ((a, b) in linked),
        )
        for a, b in itertools.combinations(range(count), 2)
    )
    return gpuhal.Snapshot(taken_at=datetime.now(timezone.utc), devices=tuple(devices), links=links)


def replayed(snapshot, path):
    """The plugin that replays this snapshot."""
    path.write_text(snapshot.to_json())
    return f"mock:{path}"


def two_sockets(root):
    """A sysfs tree with two sockets of four cores, whose second threads are CPUs 8 to 15."""
    for cpu in range(16):
        folder = root / f"devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 8 // 4}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    return str(root)
