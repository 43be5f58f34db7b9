"""The runtime on a real NVIDIA GPU, beside PyTorch."""

import os
import random
import subprocess
import sys
import threading
import time

import pytest

import gpuhal

pytestmark = pytest.mark.gpu

GIB, MIB = 1 << 30, 1 << 20
DATA = random.Random(1).randbytes(64 * MIB + 3)


@pytest.fixture
def device():
    import torch

    with gpuhal.open("nvml") as host:
        yield host.device(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


@pytest.fixture
def runtime(device):
    return device.runtime


def test_a_gibibyte_shows_in_used_memory_and_in_the_process_list(device, runtime):
    def listed_bytes():  # summed, since a container sees its pid under another number or none
        return sum(process.memory_bytes for process in device.processes())

    runtime.synchronize()  # the context takes memory of its own
    used, listed = device.memory.usage().used_bytes, listed_bytes()
    with runtime.allocate(GIB):
        assert device.memory.usage().used_bytes - used == pytest.approx(GIB, abs=32 * MIB)
        assert listed_bytes() - listed == pytest.approx(GIB, abs=32 * MIB)
    assert device.memory.usage().used_bytes == pytest.approx(used, abs=32 * MIB)


@pytest.mark.parametrize("flag", [None, "mapped", "portable", "write_combined"])
@pytest.mark.parametrize("on_stream", [False, True])
def test_a_round_trip_is_exact(runtime, flag, on_stream):
    stream = runtime.stream() if on_stream else None
    pinned = runtime.allocate_pinned(len(DATA), **({flag: True} if flag else {}))
    first, second = runtime.allocate(len(DATA)), runtime.allocate(len(DATA))
    found = bytearray(len(DATA))
    for destination, source in (pinned, DATA), (first, pinned), (second, first), (found, second):
        runtime.copy(destination, source, stream=stream)
    runtime.synchronize()
    same = found == DATA  # not in the assert, which would print 64 MiB
    assert same


def test_pytorch_reads_and_writes_a_buffer(runtime):
    import torch

    buffer, found = runtime.allocate(256), bytearray(256)
    runtime.copy(buffer, bytes(range(256)))
    tensor = torch.as_tensor(buffer, device="cuda")
    assert (tensor.data_ptr(), tensor.tolist()) == (buffer.address, list(range(256)))
    tensor += 1
    runtime.copy(found, buffer)
    assert list(found) == [*range(1, 256), 0]


def test_the_device_reads_mapped_memory_in_place(runtime):
    import torch

    pinned = runtime.allocate_pinned(4, mapped=True)
    pinned.view()[:] = bytes([1, 2, 3, 4])

    class Mapped:
        @property
        def __cuda_array_interface__(self):
            data = pinned.device_address, False
            return {"version": 3, "shape": (4,), "typestr": "|u1", "data": data}

    assert (torch.as_tensor(Mapped(), device="cuda") * 2).tolist() == [2, 4, 6, 8]


def test_streams_markers_and_callbacks_keep_their_order(runtime):
    first, second, gate, seen = runtime.stream(), runtime.stream(), threading.Event(), []
    source, result = runtime.allocate_pinned(MIB), runtime.allocate_pinned(MIB)
    buffer = runtime.allocate(MIB)
    runtime.copy(source, DATA, MIB)
    with runtime.profiler_range():
        start = first.record()
        first.call(lambda: (gate.wait(30), time.sleep(0.05)))
        runtime.copy(buffer, source, stream=first)
        source.close()
        copied = first.record()
        second.wait(copied)
        runtime.copy(result, buffer, stream=second)
        second.call(lambda: seen.append(result.view() == DATA[:MIB]))
        assert not copied.done() and not seen
        gate.set()
        second.synchronize()
    assert seen == [True]
    assert 0.04 < copied.seconds_since(start) < 30
    first.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        first.synchronize()


def test_mistakes_are_exceptions_that_pytorch_never_sees(device, runtime):
    import torch

    with pytest.raises(gpuhal.OutOfMemory) as caught:
        runtime.allocate(2 * device.memory.usage().total_bytes)
    assert (caught.value.call, caught.value.code) == ("cudaMalloc", 2)
    assert torch.ones(8, device="cuda").sum().item() == 8
    with runtime.allocate(8) as buffer, pytest.raises(ValueError, match="past the end"):
        runtime.copy(buffer, bytes(9))
    with pytest.raises(gpuhal.Closed):
        runtime.copy(buffer, bytes(8))


def test_an_error_that_the_caller_has_not_collected_is_left_for_it(runtime):
    import ctypes

    from gpuhal_nvml.cudart import libraries

    runtime.synchronize()
    cudart, found = ctypes.CDLL(next(libraries())), bytearray(4)
    error = cudart.cudaSetDevice(999)
    try:  # with an error pending, the work goes through a thread of its own
        with runtime.stream() as stream, runtime.allocate(4) as buffer:
            runtime.copy(buffer, b"data", stream=stream)
            runtime.copy(found, buffer)
            with pytest.raises(gpuhal.OutOfMemory):
                runtime.allocate(1 << 50)
    finally:
        left = cudart.cudaGetLastError()
    assert found == b"data" and left == error != 0


def test_only_the_runtime_starts_cuda_and_it_needs_no_pytorch(device):
    program = """if True:
        import ctypes, sys, gpuhal

        def has_context():
            cuda, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
            status = cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
            assert status in (0, 3), status  # 3: CUDA has not even been initialised
            return bool(active.value)

        with gpuhal.open("nvml") as host:
            device = host.device(sys.argv[1])
            assert "runtime" in device.capabilities
            host.snapshot(), device.details(), device.health()
            device.metrics.read(device.metrics.supported(), window_seconds=0.2)
            assert not has_context()
            device.runtime.allocate(1)
            assert has_context()
    """
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": device.info.uuid}
    subprocess.run([sys.executable, "-c", program, device.info.id], env=env, check=True)
