"""Links and affinity from a made-up sysfs tree."""

from pathlib import Path

import pytest

import gpuhal
from gpuhal.sdk import sysfs

# Each device's bridges, from the host bridge down, and its NUMA node.
TREE = {
    "10": ("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0", 0),
    "11": ("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0", 0),
    "12": ("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:02.0/0000:05:00.0/0000:06:00.0", 0),
    "13": ("pci0000:00/0000:00:02.0", 0),
    "41": ("pci0000:40/0000:40:01.0", 0),
    "81": ("pci0000:80/0000:80:01.0", 1),
    "c1": ("pci0000:c0/0000:c0:01.0", -1),
}


def address(bus):
    return gpuhal.PciAddress.parse(f"{bus}:00.0")


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUHAL_SYSFS_ROOT", str(tmp_path))
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    for bus, (bridges, node) in TREE.items():
        folder = tmp_path / "devices" / bridges / str(address(bus))
        folder.mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
        (folder / "local_cpulist").write_text("96-191,288-383\n")
        (tmp_path / "bus/pci/devices" / folder.name).symlink_to(folder)


@pytest.mark.parametrize(
    ("bus", "path"),
    [
        ("11", "single_switch"),
        ("12", "multiple_switches"),
        ("13", "host_bridge"),
        ("41", "numa_node"),
        ("81", "system"),
        ("c1", "unknown"),
        ("ee", "unknown"),
    ],
)
def test_the_path_follows_the_bridges(bus, path):
    assert sysfs.path_between(address("10"), address(bus)) == path
    assert sysfs.path_between(address(bus), address("10")) == path


def test_affinity_spans_many_cpus_and_invents_no_node():
    cpus = {*range(96, 192), *range(288, 384)}
    assert sysfs.affinity(address("81")) == gpuhal.Affinity(cpus=cpus, numa_node=1)
    assert sysfs.affinity(address("c1")).numa_node is None


def test_two_vendors_are_linked_through_sysfs_but_a_simulated_device_is_not(toy, install_plugin):
    source = (Path(__file__).parents[1] / "support/toy.py").read_text()
    other = source.replace('vendor="toy"', 'vendor="other"').replace("+ 0x10", "+ 0x81")
    with gpuhal.open(toy, install_plugin("other", other), "mock:laptop") as host:
        link = host.link(0, 4)
        assert (link.path, link.direct_links) == ("system", 0)
        assert link in host.snapshot().links
        assert host.link(0, 8).path == "unknown"
