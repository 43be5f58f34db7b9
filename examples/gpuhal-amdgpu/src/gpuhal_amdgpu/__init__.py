"""AMD GPUs, from the sysfs and hwmon files of the Linux amdgpu driver."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpuhal
from gpuhal import sdk

# A metric's file and scale. Where two files give one metric, the first that works is used.
DEVICE_FILES = [
    ("utilization_ratio", "gpu_busy_percent", sdk.PERCENT),
    ("memory_utilization_ratio", "mem_busy_percent", sdk.PERCENT),
    ("pcie_replays_count", "pcie_replay_count", 1),
]
HWMON_FILES = [
    ("memory_temperature_celsius", "temp3_input", sdk.MILLI),
    ("power_watts", "power1_average", sdk.MICRO),
    ("power_watts", "power1_input", sdk.MICRO),
    ("power_instant_watts", "power1_input", sdk.MICRO),
    ("power_limit_watts", "power1_cap", sdk.MICRO),
    ("power_limit_default_watts", "power1_cap_default", sdk.MICRO),
    ("power_limit_min_watts", "power1_cap_min", sdk.MICRO),
    ("power_limit_max_watts", "power1_cap_max", sdk.MICRO),
    ("clock_sm_hertz", "freq1_input", 1),
    ("clock_memory_hertz", "freq2_input", 1),
]
TEMPERATURES = {
    "temperature_celsius": "input",
    "temperature_slowdown_celsius": "crit",
    "temperature_shutdown_celsius": "emergency",
}
GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}


def highest_level_mhz(text: str) -> int | None:
    """From lines such as `1: 1800Mhz *`."""
    return max(map(int, re.findall(r"(?im)^\d+:\s*(\d+)\s*mhz", text)), default=None)


def generation(text: str) -> int | None:
    """From `16.0 GT/s PCIe`. The kernel says `Unknown` when it cannot tell."""
    return GENERATIONS.get(text.partition(" ")[0])


def lanes(text: str) -> int | None:
    """A chip with no link of its own shows 0, and one that is powered down all bits set."""
    return int(text) if 0 < int(text) <= 32 else None


def error_counts(text: str) -> dict[str, int]:
    """From the lines `ue: 0` and `ce: 1`."""
    return {kind: int(count) for kind, count in (line.split(":") for line in text.splitlines())}


def hexadecimal(text: str) -> int:
    return int(text, 16)


class AmdGpu(sdk.BaseDevice):
    def __init__(self, root: Path, address: gpuhal.PciAddress) -> None:
        super().__init__()
        self.address = address
        self.folder = sdk.sysfs.device_folder(address, root)
        self.topology = sdk.SysfsTopology(self, root=root)

    def file(self, name: str, parse: Callable[[str], Any] = int) -> sdk.FileValue:
        return sdk.FileValue(self.folder / name, parse, device=self.folder)

    def text(self, name: str) -> sdk.FileValue:
        return self.file(name, lambda text: text or None)

    def identify(self) -> gpuhal.DeviceInfo:
        def optional(name: str) -> Any:
            try:
                return self.text(name)()
            except gpuhal.GpuHalError:
                return None

        unique_id = optional("unique_id")
        render_node = next(self.folder.glob("drm/renderD*"), None)
        return gpuhal.DeviceInfo(
            uuid=unique_id and f"GPU-{unique_id}",  # as ROCm spells it
            name=optional("product_name"),
            serial=optional("serial_number"),
            pci_address=self.address,
            device_file=f"/dev/dri/{render_node.name}" if render_node else None,
        )

    def rows(self) -> list[sdk.Row]:
        if not self.folder.exists():  # gpuhal asks again, so the sensors are found on its return
            raise gpuhal.DeviceLost(f"{self.folder} has gone")
        rows = [sdk.Row(self.file(file), {name: scale}) for name, file, scale in DEVICE_FILES]
        rows += [self.pool("memory", "vram"), self.pool("bar1", "vis_vram")]
        for name, file, parse, scale in (
            ("clock_sm_max_hertz", "pp_dpm_sclk", highest_level_mhz, sdk.MEGA),
            ("clock_memory_max_hertz", "pp_dpm_mclk", highest_level_mhz, sdk.MEGA),
            ("pcie_generation_level", "current_link_speed", generation, 1),
            ("pcie_width_lanes", "current_link_width", lanes, 1),
            ("pcie_max_width_lanes", "max_link_width", lanes, 1),
        ):
            rows.append(sdk.Row(self.file(file, parse), {name: scale}))
        counts = {"ecc_corrected_count": sdk.Field("ce"), "ecc_uncorrected_count": sdk.Field("ue")}
        rows.append(sdk.Row(self.file("ras/umc_err_count", error_counts), counts))
        hwmon = next(self.folder.glob("hwmon/hwmon*"), None)
        return rows + (self.sensors(f"hwmon/{hwmon.name}") if hwmon else [])

    def pool(self, prefix: str, kind: str) -> sdk.Row:
        """One row for three metrics, so that they add up in every sample."""
        files = self.file(f"mem_info_{kind}_total"), self.file(f"mem_info_{kind}_used")

        def read() -> dict[str, int]:
            total, used = (file() for file in files)
            return {"total": total, "used": used, "free": total - used}

        parts = "total", "used", "free"
        return sdk.Row(read, {f"{prefix}_{part}_bytes": sdk.Field(part) for part in parts})

    def sensors(self, hwmon: str) -> list[sdk.Row]:
        def fan_share() -> float | None:
            speed, top = self.file(f"{hwmon}/fan1_input")(), self.file(f"{hwmon}/fan1_max")()
            return speed / top if top else None

        # The edge sensor, or else the junction's; the limits must be those of the same one.
        chip = "temp1" if (self.folder / hwmon / "temp1_input").exists() else "temp2"
        files = [(name, f"{chip}_{end}", sdk.MILLI) for name, end in TEMPERATURES.items()]
        return [
            sdk.Row(fan_share, {"fan_speed_ratio": 1}),
            *(
                sdk.Row(self.file(f"{hwmon}/{file}"), {name: scale})
                for name, file, scale in files + HWMON_FILES
            ),
        ]

    def facts(self) -> dict[str, Callable[[], Any]]:
        return {
            "pci_vendor_id": self.file("vendor", hexadecimal),
            "pci_device_id": self.file("device", hexadecimal),
            "board_part_number": self.text("product_number"),
            "vbios_version": self.text("vbios_version"),
            "amd.performance_level": self.text("power_dpm_force_performance_level"),
        }


@sdk.hookimpl
def gpuhal_describe() -> sdk.PluginInfo:
    return sdk.PluginInfo(vendor="amd", api=(1, 0))


@sdk.hookimpl
def gpuhal_open(argument: str | None) -> sdk.BaseBackend:
    """The argument is the root of sysfs."""
    root = Path(argument).absolute() if argument else sdk.sysfs.root()
    driver = root / "bus/pci/drivers/amdgpu"
    if not driver.is_dir():
        raise gpuhal.NoDriver(f"looked for {driver}; load the amdgpu kernel module")
    addresses = sorted(gpuhal.PciAddress.parse(link.name) for link in driver.glob("*:*:*.*"))
    return sdk.BaseBackend(
        [AmdGpu(root, address) for address in addresses],
        variables=["ROCR_VISIBLE_DEVICES"],
        detail=str(driver),
    )
