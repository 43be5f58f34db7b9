import threading

import pytest

import gpuhal
from gpuhal.sdk.cuda import CudaRuntime
from gpuhal_mock.runtime import SimulatedRuntime
from support.cudart import DEVICES, Cudart


@pytest.fixture
def cudart(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Cudart(tmp_path, DEVICES)


@pytest.fixture
def cuda_runtime(cudart):
    """Makes runtimes over the stand-in, and checks at the end that none misused or leaked."""
    made = []

    def make(ordinal):
        device = DEVICES[ordinal]
        info = gpuhal.DeviceInfo(uuid=device.uuid, pci_address=device.pci_address)
        made.append(CudaRuntime(lambda: info, lambda: [cudart.path]))
        return made[-1]

    yield make
    cudart.pause_copies(0)
    for runtime in made:
        runtime.close()
    assert cudart.misuses() == 0


class Machine:
    """Two devices of one kind. `used` is the first one's allocated memory."""

    def __init__(self, runtime, peer, used):
        self.runtime, self.peer, self.used = runtime, peer, used


def simulated_machine():
    sizes = []

    def reserve(size_bytes):
        if sum(sizes) + size_bytes > DEVICES[0].total_bytes:
            raise gpuhal.OutOfMemory("full")
        sizes.append(size_bytes)

    peer = SimulatedRuntime(lambda size: None, lambda size: None)
    return Machine(SimulatedRuntime(reserve, sizes.remove), peer, lambda: sum(sizes))


@pytest.fixture(params=["simulated", "cuda, the current device", "cuda, another device"])
def machine(request):
    if request.param == "simulated":
        machine = simulated_machine()
    else:
        make, cudart = map(request.getfixturevalue, ("cuda_runtime", "cudart"))
        ordinal = int("another" in request.param)
        machine = Machine(make(ordinal), make(2), lambda: cudart.used_bytes(ordinal))
    yield machine
    machine.runtime.close()
    machine.peer.close()
    assert machine.used() == 0


@pytest.fixture
def runtime(machine):
    return machine.runtime


@pytest.fixture
def gate(machine):
    """An event for a stream to wait on. It is set at the end, so that a failure cannot hang."""
    event = threading.Event()
    yield event
    event.set()
