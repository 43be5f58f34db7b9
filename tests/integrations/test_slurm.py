import json
from pathlib import Path

import pytest
from attrs import evolve

import gpuhal
from gpuhal.integrations.slurm import gres_conf
from support.command import run_gpuhal
from support.nodes import LOST, machine, replayed, two_sockets

PAIRS = [(0, 1), (2, 3)]


@pytest.fixture(autouse=True)
def _two_sockets(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUHAL_SYSFS_ROOT", two_sockets(tmp_path / "sys"))


def test_the_command_writes_the_manuals_example(tmp_path):
    plugin = replayed(machine(linked=PAIRS), tmp_path / "node.json")
    done = run_gpuhal("-p", plugin, "export", "slurm", "-o", tmp_path / "gres.conf")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr == "gpuhal: the devices are simulated\n"
    manual = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    assert f"```text\n{(tmp_path / 'gres.conf').read_text()}```" in manual


def test_the_options_reach_the_json(tmp_path):
    plugin = replayed(machine(linked=PAIRS), tmp_path / "node.json")
    options = "--json", "--no-cores", "--type", "v150", "--files", "/dev/x{index}", "--node", "n1"
    conf = json.loads(run_gpuhal("-p", plugin, "export", "slurm", *options).stdout)
    assert (conf["node"], conf["gres"]) == ("n1", "gpu:v150:4")
    assert conf["devices"][2] == {
        "id": "GPU-a2",
        "type": "v150",
        "file": "/dev/x2",
        "cores": None,
        "links": [0, 0, -1, 4],
        "flags": "nvidia_gpu_env",
    }


def test_devices_and_links_follow_the_pci_order():
    conf = gres_conf(machine(linked=[(0, 1)], changes={0: {"pci_address": "10000:01:00.0"}}))
    assert [it.file[-1] for it in conf.devices] == ["1", "2", "3", "0"]
    assert conf.devices[0].links == (-1, 0, 0, 4)


@pytest.mark.parametrize(
    ("cpus", "cores"),
    [({12}, "4-7"), ({0, 1, 8, 9}, "0-3"), ({3, 4}, "0-3,4-7"), ({0, 99}, None), ((), None)],
)
def test_cores_are_whole_sockets_in_slurms_numbering(cpus, cores):
    conf = gres_conf(machine(1, affinity=gpuhal.Affinity(cpus=cpus)))
    assert conf.devices[0].cores == cores
    assert ("Cores is left out" in " ".join(conf.warnings)) == (cores is None)


def test_the_chips_of_a_board_count_as_linked():
    with gpuhal.open("mock:iluvatar-bi150") as host:
        conf = gres_conf(host.snapshot())
    assert conf.devices[2].links[:5] == (0, 0, -1, 1, 0)


def test_warnings():
    assert gres_conf(machine(linked=PAIRS)).warnings == ()
    across = machine(linked=[(0, 2)])
    assert "puts Cores before Links" in gres_conf(across).warnings[0]
    assert gres_conf(across, cores=False).warnings == ()
    assert "links could not be read" in gres_conf(evolve(across, links=())).warnings[0]
    sick = gres_conf(machine(changes={1: {"health": LOST}}))
    assert len(sick.devices) == 4
    assert "GPU-a1 has failed" in sick.warnings[0]


def test_a_drivers_name_cannot_add_to_the_file():
    conf = gres_conf(machine(2, changes={1: {"name": "X #\nInclude /etc/y"}}))
    assert conf.gres == "gpu:iluvatar_bi_v150:1,gpu:x_include_etc_y:1"
    assert len(conf.text.splitlines()) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vendor": "nvidia"}, "iluvatar and nvidia"),
        ({"device_file": None}, "GPU-a1: its file is not known"),
        ({"device_file": "/dev/a Count=9"}, "cannot read the file name"),
        ({"device_file": "/dev/iluvatar0"}, "2 devices have the file"),
        ({"partitions": machine(1).devices}, "AutoDetect=nvml"),
    ],
)
def test_what_slurm_would_get_wrong_is_refused(change, cause):
    with pytest.raises(gpuhal.NotSupported, match=cause):
        gres_conf(machine(changes={1: change}))


@pytest.mark.parametrize(
    "options", [{"node": "n1\nX"}, {"type": "a b"}, {"files": "/dev/gpu"}, {"files": "g{index}"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="is not"):
        gres_conf(machine(), **options)


def test_a_refusal_leaves_the_old_file(toy, tmp_path):
    (tmp_path / "gres.conf").write_text("old")
    done = run_gpuhal("-p", toy, "export", "slurm", "-o", tmp_path / "gres.conf")
    assert done.returncode == 1
    assert "its file is not known" in done.stderr
    assert (tmp_path / "gres.conf").read_text() == "old"
