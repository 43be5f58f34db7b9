"""Processes, allocations and partitions account for memory."""

import os
import subprocess
import sys

import pytest

import gpuhal

GIB = 1 << 30


def test_processes_take_memory_and_give_it_back(simulate_gpus):
    machine = simulate_gpus("dgx-h100")
    gpu, neighbour = machine.open().devices[:2]
    empty = gpu.memory.usage()
    pid = machine.start_process(0, 60 * GIB, name="train.py")
    machine.start_process(0, GIB, seconds=10)
    usage = gpu.memory.usage()
    assert usage.used_bytes == 61 * GIB
    assert usage.used_bytes + usage.free_bytes + usage.reserved_bytes == usage.total_bytes
    assert neighbour.memory.usage() == empty
    with pytest.raises(gpuhal.OutOfMemory):
        machine.start_process(0, usage.free_bytes + 1)
    machine.advance(10)
    assert gpu.processes() == (gpuhal.Process(pid, 60 * GIB, name="train.py", kind="compute"),)
    machine.end_process(pid)
    assert (gpu.memory.usage(), gpu.processes()) == (empty, ())


def test_an_allocation_shows_under_this_pid():
    with gpuhal.open("mock:pcie-l40s") as host:
        gpu = host.devices[0]
        with gpu.runtime.allocate(GIB):
            assert gpu.memory.usage().used_bytes == GIB
            assert [(it.pid, it.memory_bytes) for it in gpu.processes()] == [(os.getpid(), GIB)]
            for size in (45 * GIB, 1 << 50):
                with pytest.raises(gpuhal.OutOfMemory):
                    gpu.runtime.allocate(size)
        assert (gpu.memory.usage().used_bytes, gpu.processes()) == (0, ())


def test_a_real_job_holds_memory_until_it_is_killed(simulate_gpus):
    machine = simulate_gpus("laptop")
    (gpu,) = machine.open().devices
    code = (
        "import gpuhal, sys; host = gpuhal.open(sys.argv[1]); "
        "held = host.devices[0].runtime.allocate(1 << 20); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, machine.plugin], **pipes) as job:
        job.stdout.readline()
        assert [(it.pid, it.memory_bytes) for it in gpu.processes()] == [(job.pid, 1 << 20)]
        job.kill()
    assert gpu.processes() == ()


def test_closing_a_host_frees_its_allocations(simulate_gpus):
    machine = simulate_gpus("laptop")
    with machine.open() as host:
        held = host.devices[0].runtime.allocate(1 << 20)
    assert machine.open().devices[0].memory.usage().used_bytes == 0
    held.close()


def test_slices_have_their_own_memory_and_add_up_in_the_parent(simulate_gpus):
    machine = simulate_gpus("a100-mig")
    host = machine.open()
    parent = host.devices[0]
    large, _, small, _ = slices = parent.partitions()
    profiles = [it.info.partition_profile for it in slices]
    assert profiles == ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]
    assert {it.info.parent_id for it in slices} == {parent.info.id}
    assert host.environment([small])["CUDA_VISIBLE_DEVICES"] == small.info.uuid
    machine.start_process(large, 30 * GIB)
    with small.runtime.allocate(GIB):
        assert [it.memory.usage().used_bytes // GIB for it in (parent, *slices)] == [
            31,
            30,
            0,
            1,
            0,
        ]
    with pytest.raises(gpuhal.OutOfMemory):
        machine.start_process(small, 10 * GIB)
    with pytest.raises(ValueError, match="is partitioned"):
        machine.start_process(parent)
    assert "utilization_ratio" not in parent.metrics.supported()
    machine.xid(small, 79)
    assert {it.health().state for it in (parent, *slices)} == {"failed"}


def test_a_slice_drives_its_share_of_the_chip(simulate_gpus, tmp_path):
    path = tmp_path / "mig.toml"
    path.write_text('[[devices]]\nmodel = "h100"\npartitions = ["3g.40gb", "4g.40gb"]')
    machine = simulate_gpus(path)
    (parent,) = machine.open().devices
    samplers = [it.metrics.sampler(["sm_active_ratio"]) for it in (parent, *parent.partitions())]
    machine.load(parent.partitions()[0])
    for sampler in samplers:
        sampler.read()
    machine.advance(1)
    whole, busy, idle = (sampler.read()["sm_active_ratio"] for sampler in samplers)
    assert (whole, idle) == (pytest.approx(busy * 3 / 7, abs=1e-5), 0)
    assert busy > 0.9


def test_a_container_sees_its_slice_but_not_the_parents_memory(tmp_path):
    path = tmp_path / "container.toml"
    path.write_text('[[devices]]\nmodel = "a100"\npartitions = ["2g.20gb"]\nparent_denied = true')
    with gpuhal.open(f"mock:{path}") as host:
        (parent,) = host.snapshot().devices
    assert parent.missing["memory_total_bytes"] == "no_permission"
    assert (parent.processes, parent.health.state) == (None, "ok")
    assert parent.partitions[0].metrics["memory_total_bytes"] == 19968 << 20


def test_shared_memory_and_processes_of_unknown_size(simulate_gpus, tmp_path):
    path = tmp_path / "odd.toml"
    path.write_text(
        '[[devices]]\nmodel = "l40s"\nhas = ["shared_memory"]\n'
        'lacks = ["process_memory", "power_watts"]'
    )
    machine = simulate_gpus(path)
    machine.start_process(0, GIB)
    (device,) = machine.open().snapshot().devices
    assert device.memory_shared
    assert device.processes[0].memory_bytes is None
    assert device.missing["power_watts"] == "not_supported"


def test_a_copy_stays_within_a_vendor_as_on_real_cards(simulate_gpus):
    devices = simulate_gpus("mixed").open().devices
    runtime, found = devices[0].runtime, bytearray(4)
    own, peer, foreign = (devices[n].runtime.allocate(4) for n in (0, 1, 4))
    runtime.copy(own, b"data")
    runtime.copy(peer, own)
    runtime.copy(found, peer)
    assert found == b"data"
    with pytest.raises(ValueError, match="another vendor"):
        runtime.copy(foreign, own)
