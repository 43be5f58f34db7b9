"""A plugin as it was written for API 1.0. FROZEN: if a change to gpuhal breaks it, mend gpuhal.

Its argument is a folder, which serves as sysfs and holds its sensors. Its C library is libc.
"""

import ctypes
import time
from contextlib import contextmanager
from pathlib import Path

import gpuhal
from gpuhal import sdk
from gpuhal.sdk.cuda import BaseRuntime, CudaRuntime, find_cudart

WATTS = 120


class Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Libc(sdk.CLibrary):
    def error(self, symbol, status):
        error = super().error(symbol, status)
        return type(error)("libc refused", call=symbol, code=status)

    def recover(self, status):
        return False


class Clock(sdk.TableClock):
    def supported_hertz(self, domain):
        if domain != gpuhal.ClockDomain.SM:
            return super().supported_hertz(domain)
        return 900 * sdk.MEGA, self.device.clock.max_hertz(domain)

    def throttle_reasons(self):
        return frozenset({gpuhal.ThrottleReason.CLOCK_SETTING})


class Memory(sdk.TableMemory):
    def retired_pages(self):
        return gpuhal.RetiredPages(corrected=0, uncorrected=0, pending=False)

    def remapped_rows(self):
        return gpuhal.RemappedRows(corrected=1, uncorrected=0, pending=False, failed=False)


class Topology(sdk.SysfsTopology):
    def link(self, peer):
        return gpuhal.Link(path=super().link(peer).path, direct_links=2)

    def peer_access(self, peer):
        return frozenset({gpuhal.PeerAccess.READ, gpuhal.PeerAccess.WRITE})

    def board(self):
        return gpuhal.Board(id=f"board-{self.device.number}", multi_chip=False, position=0)


class Events(sdk.EventQueue):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def supported(self):
        return frozenset({gpuhal.EventKind.XID})

    def poll(self, timeout):
        if not self.path.exists():
            time.sleep(timeout)
            return None
        code = int(self.path.read_text())
        self.path.unlink()
        return gpuhal.Event(kind=gpuhal.EventKind.XID, time=time.time(), code=code)


class Profiler(sdk.Group):
    metrics = ("sm_active_ratio", "tensor_active_ratio")

    def supported(self):
        return ["sm_active_ratio"]

    @contextmanager
    def open(self, names):
        first = [gpuhal.NoData("no interval yet")]
        absent = gpuhal.NotSupported("no tensor units")
        yield lambda: {
            "sm_active_ratio": first.pop() if first else 0.25,
            "tensor_active_ratio": absent,
        }


class NoRuntime(BaseRuntime):
    def available(self):
        return False

    def connect(self):
        raise gpuhal.NotSupported("a slice has no runtime")


class Slice(sdk.BaseDevice):
    def __init__(self, parent):
        super().__init__()
        self.parent = parent
        self.runtime = NoRuntime()
        self.metrics = sdk.ReadTable(self.rows)

    def identify(self):
        return gpuhal.DeviceInfo(
            uuid=f"SLICE-{self.parent.number}",
            name="Frozen slice",
            pci_address=self.parent.address,
            partition_profile="half",
        )

    def rows(self):
        scales = {"total": 4, "used": 1, "free": 3}
        sizes = {f"memory_{part}_bytes": scale * sdk.MIB for part, scale in scales.items()}
        return [sdk.Row(lambda: 1024, sizes)]


class Device(sdk.BaseDevice):
    def __init__(self, libc, root, number):
        super().__init__()
        self.libc, self.root, self.number = libc, root, number
        self.address = gpuhal.PciAddress.parse(f"0000:0{number + 1}:00.0")
        self.folder = sdk.sysfs.device_folder(self.address, root)
        self.clock = Clock(self)
        self.memory = Memory(self, shared=False)
        self.topology = Topology(self, root=root)
        self.events = Events(root / f"xid.{number}")
        self.runtime = CudaRuntime(lambda: self.info, self.runtime_libraries)
        self.state = {"limit": 250, "ecc": True, "mode": "quiet", "corrected": 3}
        self.settings = sdk.SettingTable(self.setting_rows(), actions=self.actions)

    def runtime_libraries(self):
        found = find_cudart("FROZEN_CUDART", [str(self.root / "lib")], corex=False)
        return [path for path in found if path.startswith(str(self.root))]

    def identify(self):
        return gpuhal.DeviceInfo(
            uuid=f"FROZEN-{self.number}",
            name="Frozen 16GB",
            pci_address=str(self.address),
            serial=f"S{self.number}",
            driver_version="1.0",
            device_file=f"/dev/frozen{self.number}",
            simulated=False,
        )

    def rows(self):
        def file(name, parse=int):
            return sdk.FileValue(self.folder / name, parse, device=self.folder)

        def seconds(now):
            return now.seconds + now.nanoseconds * 1e-9

        symbols = "clock_gettime_v2", "clock_gettime"
        now = self.libc.bind(symbols, time.CLOCK_MONOTONIC, sdk.Out(Timespec, seconds=0))
        kib = {"total": 16 << 20, "used": 2 << 20, "free": 13 << 20, "reserved": 1 << 20}
        return [
            sdk.Row(self.libc.bind("no_such_call", sdk.Out(ctypes.c_uint)), {"power_watts": 1}),
            sdk.Row(file("microwatts"), {"power_watts": sdk.MICRO}),
            sdk.Row(file("degrees", float), {"temperature_celsius": 1}),
            sdk.Row(lambda: 30, {"utilization_ratio": sdk.PERCENT}),
            sdk.Row(lambda: None, {"fan_speed_ratio": 1}),
            sdk.Row(lambda: self.state["limit"] * 1000, {"power_limit_watts": sdk.MILLI}),
            sdk.Row(lambda: kib, {f"memory_{it}_bytes": sdk.Field(it, sdk.KIB) for it in kib}),
            sdk.Row(
                lambda: (900, 1800),
                {
                    "clock_sm_hertz": sdk.Field(0, sdk.MEGA),
                    "clock_sm_max_hertz": sdk.Field(key=1, scale=sdk.MEGA),
                },
                constant=True,
            ),
            sdk.Row(
                lambda: self.state,
                {
                    "ecc_corrected_count": sdk.Field("corrected"),
                    "ecc_uncorrected_count": lambda _: 0,
                },
            ),
            sdk.Row(
                now,
                {
                    "energy_joules": sdk.Field(scale=WATTS, convert=seconds),
                    "pcie_receive_bytes_per_second": sdk.Field(convert=seconds, rate=True),
                    "frozen.uptime_seconds": sdk.Field("seconds"),
                },
            ),
            sdk.Row(lambda: 7, {"frozen.late_count": 1}),
            Profiler(),
        ]

    def setting_rows(self):
        state = self.state
        return [
            sdk.Setting(
                "power_limit_watts",
                choices=lambda: gpuhal.Choices(minimum=150, maximum=300, default=250),
                read=lambda: state["limit"],
                write=lambda watts: state.update(limit=watts),
            ),
            sdk.Setting(
                "ecc_mode",
                choices=lambda: gpuhal.Choices(values=(False, True)),
                read=lambda: gpuhal.SettingState(True, state["ecc"]),
                write=lambda on: state.update(ecc=on),
                reset=lambda: state.update(ecc=True),
            ),
            sdk.Setting(
                "frozen.mode",
                choices=lambda: gpuhal.Choices(values=("quiet", "loud"), default="quiet"),
                read=lambda: state["mode"],
                write=lambda mode: state.update(mode=mode),
            ),
        ]

    def actions(self):
        return {"clear_ecc_counts": lambda: self.state.update(corrected=0)}

    def processes(self):
        return [gpuhal.Process(745, 1 << 30, name="train", kind="compute")]

    def partitions(self):
        return [Slice(self)] if self.number == 1 else []

    def facts(self):
        return {
            "vbios_version": lambda: "1.0.0",
            "frozen.host": lambda: self.libc.call("gethostname", sdk.Text(256)),
            "frozen.cpus": lambda: sorted(sdk.sysfs.parse_cpu_list("0-2")),
            "frozen.numa_node": lambda: sdk.sysfs.numa_node(self.address, self.root),
            "frozen.refused": lambda: self.libc.call("clock_gettime", 12345, sdk.Out(Timespec)),
        }

    def findings(self):
        yield gpuhal.Finding("frozen.dust", gpuhal.Severity.INFO, gpuhal.Action.NONE, "Dusty")
        if (self.root / "link-down").exists():
            yield gpuhal.Finding.standard("link_down", "link 1")


class Backend(sdk.BaseBackend):
    def links(self, devices):
        return list(super().links(devices))

    def environment(self, devices):
        return {**super().environment(devices), "FROZEN_COUNT": str(len(devices))}

    def close(self):
        for device in self.devices():
            device.runtime.close()


@sdk.hookimpl
def gpuhal_describe():
    assert sdk.API_VERSION >= (1, 0)
    uptime = gpuhal.MetricSpec(
        "frozen.uptime_seconds", "Time up.", kind="counter", cheap=True, minimum=0, maximum=4e9
    )
    return sdk.PluginInfo(
        vendor="frozen",
        api=(1, 0),
        automatic=False,
        metrics=[uptime],
        settings=[gpuhal.SettingSpec("frozen.mode", "word", "How loud the device is.")],
    )


@sdk.hookimpl
def gpuhal_open(argument):
    root = Path(argument) if argument else sdk.sysfs.root()
    if not root.is_dir():
        raise gpuhal.NoDriver(f"looked for {root}")
    candidates = ["/nonexistent/libc.so", "libc.so.6"]
    libc = Libc(candidates, require="clock_gettime", errors={-1: gpuhal.NotSupported})
    assert libc.has("gethostname") and libc.cdll.getpid() > 0
    return Backend(
        [Device(libc, root, number) for number in range(2)],
        variables=["FROZEN_DEVICES"],
        detail=libc.path,
        versions={"driver": "1.0"},
        metrics=[gpuhal.MetricSpec("frozen.late_count", "Known only once open.")],
    )
