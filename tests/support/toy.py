"""A small SDK plugin whose argument is a folder. A file there named `CALL.N` makes that call on
device N misbehave in the way that the file's text names, and `any.N` does so for every call."""

import ctypes
import os
import threading
import time
from pathlib import Path

import gpuhal
from gpuhal import sdk

LIBRARY_LOCK = threading.Lock()


def misbehave(folder, call, number=""):
    with LIBRARY_LOCK:
        pass
    path = Path(folder or "/nonexistent", f"{call}.{number}")
    try:
        fault = path.read_text()
    except OSError:
        return
    with open(path.with_name("log"), "a") as log:
        print(os.getpid(), call, number, fault, file=log)
    if fault == "hang":
        while path.exists():
            time.sleep(0.01)
    elif fault == "hang for good":
        time.sleep(600)
    elif fault == "hang with the GIL":
        ctypes.PyDLL(None).sleep(600)
    elif fault == "hang with the lock":
        with LIBRARY_LOCK:
            time.sleep(600)
    elif fault == "crash":
        ctypes.string_at(0)
    elif fault == "exit":
        os._exit(3)
    elif fault == "lost":
        raise gpuhal.DeviceLost("gone", call="toyRead", code=15)
    elif fault == "bug":
        raise ZeroDivisionError("a bug in the plugin")


class ToyEvents(sdk.EventQueue):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def supported(self):
        return frozenset({gpuhal.EventKind.XID})

    def poll(self, timeout):
        if not self.path.exists():
            time.sleep(timeout)
            return None
        if self.path.read_text() == "error":
            raise gpuhal.DriverError("the event set is broken")
        code = int(self.path.read_text())
        self.path.unlink()
        return gpuhal.Event(kind=gpuhal.EventKind.XID, time=time.time(), code=code)


class ToyTopology(sdk.SysfsTopology):
    def link(self, peer):
        for device in (self.device, peer):
            device.may_fail("link")
        return gpuhal.Link(path=gpuhal.LinkPath.HOST_BRIDGE, direct_links=2)

    def affinity(self):
        return gpuhal.Affinity(cpus={min(os.sched_getaffinity(0))}, numa_node=0)


class ToyDevice(sdk.BaseDevice):
    def __init__(self, folder, number):
        super().__init__()
        self.folder, self.number = folder, number
        self.topology = ToyTopology(self)
        self.events = ToyEvents(Path(folder or "/nonexistent", f"xid.{number}"))
        self.values = {"power_limit_watts": 300, "compute_mode": "default"}
        self.settings = sdk.SettingTable(
            [
                self.setting("power_limit_watts", minimum=100, maximum=400, default=300),
                self.setting("compute_mode", values=("default", "prohibited")),
            ]
        )

    def may_fail(self, call):
        misbehave(self.folder, "any", self.number)
        misbehave(self.folder, call, self.number)

    def setting(self, name, **choices):
        def write(value):
            self.may_fail(name)
            self.values[name] = value

        return sdk.Setting(
            name,
            read=lambda: self.values[name],
            write=write,
            choices=lambda: gpuhal.Choices(**choices),
        )

    def identify(self):
        self.may_fail("identify")
        address = f"0000:{self.number + 0x10:02x}:00.0"
        nameless = Path(self.folder or "/nonexistent", f"no_uuid.{self.number}").exists()
        uuid = None if nameless else f"TOY-{self.number}abc"
        return gpuhal.DeviceInfo(uuid=uuid, name="Toy", pci_address=address)

    def rows(self):
        def power():
            self.may_fail("power")
            return 71_500 + self.number * 1000

        return [
            sdk.Row(power, {"power_watts": sdk.MILLI}),
            sdk.Row(lambda: 1410, {"clock_sm_hertz": sdk.MEGA}),
            sdk.Row(lambda: os.getpid(), {"toy.pid_count": 1}),
            sdk.Row(
                lambda: {"total": 8, "used": 2, "free": 6},
                {f"memory_{it}_bytes": sdk.Field(it, sdk.MIB) for it in ("total", "used", "free")},
            ),
            sdk.Row(
                time.monotonic, {"pcie_receive_bytes_per_second": sdk.Field(scale=1000, rate=True)}
            ),
        ]

    def facts(self):
        unpicklable = type("Text", (str,), {})
        return {"toy.handle": lambda: ctypes.c_void_p(1), "toy.odd": lambda: unpicklable("text")}

    def processes(self):
        self.may_fail("processes")
        return [gpuhal.Process(745, 1 << 20)]


@sdk.hookimpl
def gpuhal_describe():
    pid = gpuhal.MetricSpec("toy.pid_count", "The process that made the call.")
    return sdk.PluginInfo(vendor="toy", api=(1, 0), automatic=False, metrics=[pid])


@sdk.hookimpl
def gpuhal_open(argument):
    misbehave(argument, "open")
    return sdk.BaseBackend([ToyDevice(argument, n) for n in range(4)], variables=["TOY_DEVICES"])
