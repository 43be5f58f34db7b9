"""Buffers and copies, which behave alike on the simulator and over libcudart."""

import array
import copy
import ctypes
import gc
import itertools
import mmap
import pickle
import random

import pytest

import gpuhal
from support.waiting import until

DATA = random.Random(1).randbytes(4096)


def contents(runtime, buffer):
    found = bytearray(buffer.size_bytes)
    runtime.copy(found, buffer)
    return bytes(found)


def test_objects_fit_their_protocols(runtime):
    stream = runtime.stream()
    assert isinstance(runtime, gpuhal.Runtime)
    assert isinstance(runtime.allocate(1), gpuhal.DeviceBuffer)
    assert isinstance(runtime.allocate_pinned(1), gpuhal.PinnedBuffer)
    assert isinstance(stream, gpuhal.Stream)
    assert isinstance(stream.record(), gpuhal.Marker)


def test_only_mapped_memory_has_a_device_address(runtime):
    assert runtime.allocate_pinned(1, mapped=True).device_address > 0
    assert runtime.allocate_pinned(1).device_address is None


@pytest.mark.parametrize("on_stream", [False, True])
def test_data_survives_every_direction(runtime, on_stream):
    stream = runtime.stream() if on_stream else None
    pinned, device = runtime.allocate_pinned, runtime.allocate
    kinds = pinned, device, device, pinned, bytearray, device, bytearray
    route = [DATA, *(kind(len(DATA)) for kind in kinds)]
    for source, destination in itertools.pairwise(route):
        runtime.copy(destination, source, stream=stream)
    if stream:
        stream.synchronize()
    assert route[-1] == DATA


def test_any_python_buffer_is_a_source_and_any_writable_one_a_destination(runtime):
    buffer = runtime.allocate(16)
    square = memoryview(bytearray(DATA[:16])).cast("H", (2, 4))
    floats = array.array("d", [1.5, -2.5])
    for source in DATA[:16], memoryview(DATA)[7:23], floats, square, (ctypes.c_int * 4)(1, 2, 3):
        runtime.copy(buffer, source)
        for destination in array.array("i", [0] * 4), mmap.mmap(-1, 16), (ctypes.c_char * 16)():
            runtime.copy(destination, buffer)
            assert bytes(destination) == bytes(source)


def test_strided_memory_is_gathered_and_scattered(runtime):
    buffer, target = runtime.allocate(3), bytearray(b"........")
    runtime.copy(buffer, memoryview(b"abcdef")[::-2])
    runtime.copy(memoryview(target)[::2], buffer, destination_offset=1)
    assert target == b"..f.d.b."
    with pytest.raises(ValueError, match="contiguous"):
        runtime.copy(buffer, memoryview(b"abcdef")[::2], stream=runtime.stream())


def test_a_copy_does_what_slicing_does_or_changes_nothing(runtime):
    choose, model, buffer = random.Random(2), bytearray(32), runtime.allocate(32)
    runtime.copy(buffer, model)
    refused = 0
    for _ in range(150):
        source = choose.randbytes(choose.randrange(24))
        size = choose.choice([None, choose.randrange(20)])
        to, start = choose.randrange(34), choose.randrange(8)
        count = len(source) - start if size is None else size
        offsets = {"destination_offset": to, "source_offset": start}
        if count < 0 or start + count > len(source) or to + count > len(model):
            refused += 1
            with pytest.raises(ValueError, match="past the end"):
                runtime.copy(buffer, source, size, **offsets)
        else:
            runtime.copy(buffer, source, size, **offsets)
            model[to : to + count] = source[start : start + count]
        assert contents(runtime, buffer) == model
    assert 20 < refused < 130


def test_mistakes_are_named(runtime):
    buffer, objects = runtime.allocate(8), (ctypes.py_object * 1)(None)
    for error, words, mistake in [
        (TypeError, "read-only", lambda: runtime.copy(b"12345678", buffer)),
        (TypeError, "not a str", lambda: runtime.copy(buffer, "text")),
        (TypeError, "not a int", lambda: runtime.copy(buffer.address, b"1")),
        (TypeError, "Python objects", lambda: runtime.copy(objects, buffer)),
        (TypeError, "whole number", lambda: runtime.copy(buffer, b"12", 1.0)),
        (TypeError, "runtime.stream", lambda: runtime.copy(buffer, b"1", stream=0)),
        (ValueError, "at least 0", lambda: runtime.copy(buffer, b"1", destination_offset=-1)),
        (ValueError, "at least 0", lambda: runtime.copy(buffer, b"1", -1)),
        (ValueError, "past the end", lambda: runtime.copy(buffer, b"1", 2**64 + 1)),
        (ValueError, "overlap", lambda: runtime.copy(buffer, buffer, 4, source_offset=3)),
        (ValueError, "at least 1", lambda: runtime.allocate(0)),
        (ValueError, "at least 1", lambda: runtime.allocate_pinned(-1)),
        (TypeError, "whole number", lambda: runtime.allocate(True)),
        (TypeError, "pickled", lambda: pickle.dumps(buffer)),
        (TypeError, "duplicated", lambda: copy.copy(buffer)),
    ]:
        with pytest.raises(error, match=words):
            mistake()


@pytest.mark.parametrize("size", [5 << 30, 2**62, 2**64 + 1])
def test_too_much_is_out_of_memory_and_the_runtime_goes_on(machine, runtime, size):
    with pytest.raises(gpuhal.OutOfMemory):
        runtime.allocate(size)
    with pytest.raises(gpuhal.OutOfMemory):
        runtime.allocate_pinned(size << 30)
    with runtime.allocate(7):
        assert machine.used() == 7


def test_a_closed_buffer_is_freed_once_and_refuses_use(machine, runtime):
    with runtime.allocate(8) as buffer, runtime.allocate_pinned(8, mapped=True) as pinned:
        assert machine.used() == 8
    assert machine.used() == 0
    buffer.close()
    for use in (
        lambda: buffer.address,
        lambda: pinned.device_address,
        pinned.view,
        lambda: runtime.copy(buffer, b"1"),
        lambda: runtime.copy(bytearray(8), pinned),
    ):
        with pytest.raises(gpuhal.Closed, match="buffer is closed"):
            use()


def test_a_dropped_buffer_is_freed_and_makes_room_at_once(machine, runtime):
    for _ in range(20):
        runtime.allocate(3 << 30)  # two do not fit
    until(lambda: machine.used() == 0)


def test_a_view_outlives_its_buffer_and_the_runtime(runtime):
    pinned = runtime.allocate_pinned(len(DATA))
    runtime.copy(pinned, DATA)
    tail = pinned.view()[100:]
    pinned.close()
    del pinned
    runtime.close()
    gc.collect()
    tail[0] = DATA[100] ^ 1
    assert tail[1:] == DATA[101:] and tail[0] != DATA[100]


def test_two_devices_share_buffers_but_not_streams(machine, runtime):
    theirs, pinned = machine.peer.allocate(4), machine.peer.allocate_pinned(4, portable=True)
    ours = runtime.allocate(4)
    machine.peer.copy(theirs, b"peer")
    runtime.copy(ours, theirs)
    runtime.copy(pinned, ours)
    assert pinned.view() == b"peer"
    with pytest.raises(ValueError, match="another device"):
        runtime.copy(ours, b"1", stream=machine.peer.stream())


def test_closing_the_runtime_frees_everything_and_ends_all_use(machine, runtime):
    buffer, stream = runtime.allocate(8), runtime.stream()
    marker = stream.record()
    runtime.close()
    assert machine.used() == 0
    for use in (
        lambda: buffer.address,
        lambda: runtime.allocate(1),
        lambda: runtime.copy(bytearray(1), b"1"),
        runtime.profiler_range,
        runtime.synchronize,
        stream.synchronize,
        marker.done,
    ):
        with pytest.raises(gpuhal.Closed, match="runtime is closed"):
            use()
    for resource in buffer, stream, marker, runtime:
        resource.close()


def test_a_runtime_that_was_closed_unused_never_starts(runtime):
    runtime.close()
    with pytest.raises(gpuhal.Closed):
        runtime.allocate(1)
