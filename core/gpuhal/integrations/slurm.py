"""A node's gres.conf for Slurm, from a snapshot."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from attrs import frozen

from gpuhal.integrations._shared import single_vendor, slug
from gpuhal.model.enums import HealthState, LinkPath
from gpuhal.model.errors import NotSupported
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot
from gpuhal.sdk import sysfs

__all__ = ["GresConf", "GresDevice", "gres_conf"]

# Which variable Slurm sets for a job. With no flag it sets every one that it knows.
_FLAGS = {
    "nvidia": "nvidia_gpu_env",
    "iluvatar": "nvidia_gpu_env",
    "amd": "amd_gpu_env",
    "intel": "intel_gpu_env",
}
_MOST_LINKS = 1023
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_FILE = re.compile(r"/[\w./+@:-]+", re.ASCII)

_Links = Mapping[tuple[str, str], int | None]


@frozen(kw_only=True)
class GresDevice:
    """One line of gres.conf. `cores` is in Slurm's numbering, which is not the kernel's."""

    id: str
    type: str
    file: str
    cores: str | None
    links: tuple[int, ...]
    flags: str | None


@frozen(kw_only=True)
class GresConf:
    """`gres` belongs on the node's line in slurm.conf. `warnings` are for the administrator."""

    node: str | None
    gres: str
    devices: tuple[GresDevice, ...]
    warnings: tuple[str, ...]

    @property
    def text(self) -> str:
        node = f"NodeName={self.node} " if self.node else ""
        lines = [
            "# Written by gpuhal export slurm. In slurm.conf, set GresTypes=gpu,",
            f"# and on the node's line Gres={self.gres}",
            f"{node}AutoDetect=off",
        ]
        for device in self.devices:
            fields = {
                "Name": "gpu",
                "Type": device.type,
                "File": device.file,
                "Cores": device.cores,
                "Links": ",".join(map(str, device.links)),
                "Flags": device.flags,
            }
            lines.append(node + " ".join(f"{key}={it}" for key, it in fields.items() if it))
        return "\n".join(lines) + "\n"


def gres_conf(
    snapshot: Snapshot,
    *,
    node: str | None = None,
    type: str | None = None,
    files: str | None = None,
    cores: bool = True,
) -> GresConf:
    """Describe the devices to Slurm. Call it on the node: `cores` reads this machine's sockets.

    `node` starts each line with that name, for a file that nodes share. `type` replaces the
    model's name, and `files`, such as `/dev/gpu{index}`, the device files that the plugin gives.
    """
    _check_options(node, type, files)
    devices = _in_slurm_order(snapshot.devices)
    links = {
        # Slurm knows no other nearness, so two chips of one board count as linked.
        pair: (link.direct_links or 1) if link.path is LinkPath.SAME_BOARD else link.direct_links
        for link in snapshot.links
        for pair in ((link.a, link.b), (link.b, link.a))
    }
    sockets = _sockets() if cores else []
    near = {device.id: _cores_near(device, sockets) for device in devices}
    lines = tuple(
        GresDevice(
            id=device.id,
            type=type or slug(device.name or device.vendor, "_").lower() or "unknown",
            file=_file(device, files, index),
            cores=near[device.id],
            links=tuple(
                -1 if peer is device else min(links.get((device.id, peer.id)) or 0, _MOST_LINKS)
                for peer in devices
            ),
            flags=_FLAGS.get(device.vendor),
        )
        for index, device in enumerate(devices)
    )
    for file, uses in collections.Counter(line.file for line in lines).items():
        if uses > 1:
            raise NotSupported(
                f"{uses} devices have the file {file}: give a pattern for the files (--files)"
            )
    counts = collections.Counter(line.type for line in lines)
    return GresConf(
        node=node,
        gres=",".join(f"gpu:{name}:{count}" for name, count in counts.items()),
        devices=lines,
        warnings=(*_doubts(devices, links), *(_core_doubts(near, links) if cores else ())),
    )


def _check_options(node: str | None, type: str | None, files: str | None) -> None:
    for what, name in (("node name", node), ("type", type)):
        if name is not None and not _NAME.fullmatch(name):
            raise ValueError(f"a {what} is made of letters, digits and _.- and {name!r} is not")
    if files is not None and not (
        "{index}" in files and _FILE.fullmatch(files.replace("{index}", "0"))
    ):
        raise ValueError(f"{files!r} is not a pattern of files such as /dev/gpu{{index}}")


def _in_slurm_order(devices: Sequence[DeviceSnapshot]) -> list[DeviceSnapshot]:
    if not devices:
        raise NotSupported("there are no devices to describe; gpuhal doctor says why")
    single_vendor(devices, "Slurm")
    for device in devices:
        if device.partitioned:
            raise NotSupported(
                "Slurm can confine a job to a partition only with its own AutoDetect=nvml",
                device=device.id,
            )
    # A job is told its devices by number, and Slurm takes the numbers to follow the PCI order.
    if all(device.pci_address for device in devices):
        return sorted(devices, key=lambda device: str(device.pci_address).zfill(16))
    return list(devices)


def _file(device: DeviceSnapshot, pattern: str | None, index: int) -> str:
    file = pattern.replace("{index}", str(index)) if pattern else device.device_file
    if not file or not _FILE.fullmatch(file):
        problem = f"Slurm cannot read the file name {file!r}" if file else "its file is not known"
        raise NotSupported(f"{problem}: give a pattern for the files (--files)", device=device.id)
    return file


class _Socket(NamedTuple):
    cpus: frozenset[int]
    cores: str


def _sockets() -> list[_Socket]:
    """Slurm numbers cores socket by socket, and the threads of a core share its number."""
    packages: dict[str, set[frozenset[int]]] = {}
    try:
        for folder in (sysfs.root() / "devices/system/cpu").glob("cpu[0-9]*/topology"):
            threads = sysfs.parse_cpu_list((folder / "thread_siblings_list").read_text())
            packages.setdefault((folder / "physical_package_id").read_text(), set()).add(threads)
    except (OSError, ValueError):
        return []
    sockets, first = [], 0
    for cores in sorted(packages.values(), key=lambda cores: sorted(itertools.chain(*cores))):
        cpus = frozenset(itertools.chain(*cores))
        sockets.append(_Socket(cpus, f"{first}-{first + len(cores) - 1}"))
        first += len(cores)
    return sockets


def _cores_near(device: DeviceSnapshot, sockets: Sequence[_Socket]) -> str | None:
    """Whole sockets, since Slurm matches devices with cores at that level."""
    cpus = device.affinity.cpus if device.affinity else frozenset()
    near = [socket for socket in sockets if socket.cpus & cpus]
    if not cpus or cpus.difference(*(socket.cpus for socket in near)):
        return None
    return ",".join(socket.cores for socket in near)


def _doubts(devices: Sequence[DeviceSnapshot], links: _Links) -> Iterator[str]:
    if any(device.simulated for device in devices):
        yield "the devices are simulated"
    for device in devices:
        if device.health.state is HealthState.FAILED:
            yield f"{device.id} has failed; it is listed, so that the others keep their numbers"
    if any(links.get((a.id, b.id)) is None for a, b in itertools.combinations(devices, 2)):
        yield "some links could not be read; Links has 0 for them, as Slurm has no other mark"


def _core_doubts(near: Mapping[str, str | None], links: _Links) -> Iterator[str]:
    if unplaced := sum(cores is None for cores in near.values()):
        yield f"Cores is left out for {unplaced} devices, whose CPUs are not known on this machine"
        return
    for device, cores in near.items():
        counts = {peer: links.get((device, peer)) or 0 for peer in near if peer != device}
        at_home = max((count for peer, count in counts.items() if near[peer] == cores), default=0)
        if max(counts.values(), default=0) > at_home:
            yield (
                f"{device} is best linked to a device on another socket, and Slurm puts Cores "
                "before Links: leave Cores out to keep such pairs together"
            )
            return
