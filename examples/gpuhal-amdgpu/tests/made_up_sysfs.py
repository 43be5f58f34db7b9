"""A made-up sysfs tree, laid out as the kernel's documentation describes. Run it to write one."""

import sys
from pathlib import Path

GIB = 1 << 30

COMMON = {
    "vendor": "0x1002",
    "class": "0x030000",
    "numa_node": 0,
    "local_cpulist": "0-15",
    "current_link_speed": "16.0 GT/s PCIe",
    "max_link_speed": "16.0 GT/s PCIe",
    "current_link_width": 16,
    "max_link_width": 16,
    "gpu_busy_percent": 57,
    "mem_busy_percent": 8,
    "pcie_replay_count": 0,
    "vbios_version": "113-MADEUP-100",
    "power_dpm_force_performance_level": "auto",
    "pp_dpm_sclk": "S: 19Mhz\n0: 500Mhz\n1: 1700Mhz *\n2: 2100Mhz",
    "pp_dpm_mclk": "0: 96Mhz\n1: 1200Mhz *",
}
SENSORS = {
    "temp2_input": 61_000,
    "temp2_crit": 110_000,
    "temp2_emergency": 115_000,
    "temp3_input": 54_000,
    "power1_cap": 300_000_000,
    "power1_cap_default": 300_000_000,
    "power1_cap_min": 100_000_000,
    "power1_cap_max": 330_000_000,
    "freq1_input": 1_700_000_000,
    "freq2_input": 1_200_000_000,
}

# No edge sensor, fan or averaged power; it has a name and counts its errors.
SERVER = {
    "device": "0x74a1",
    "unique_id": "1a2b3c4d5e6f7081",
    "product_name": "Made-up Accelerator",
    "product_number": "102-MADEUP-00",
    "serial_number": "692200000001",
    "mem_info_vram_total": 64 * GIB,
    "mem_info_vram_used": 3 * GIB,
    "ras/umc_err_count": "ue: 0\nce: 2",
    "drm/renderD128/dev": "226:128",
    **{f"hwmon/hwmon3/{name}": value for name, value in SENSORS.items()},
    "hwmon/hwmon3/power1_input": 212_000_000,
}
DESKTOP_SENSORS = {
    **SENSORS,
    "temp1_input": 48_500,
    "temp1_crit": 100_000,
    "temp1_emergency": 105_000,
    "power1_average": 143_000_000,
    "fan1_input": 825,
    "fan1_max": 3300,
}
DESKTOP = {
    "device": "0x744c",
    "unique_id": "",
    "mem_info_vram_total": 16 * GIB,
    "mem_info_vram_used": GIB,
    "mem_info_vis_vram_total": 256 << 20,
    "mem_info_vis_vram_used": 16 << 20,
    **{f"hwmon/hwmon4/{name}": value for name, value in DESKTOP_SENSORS.items()},
}
CARDS = {"0000:00:01.0/0000:03:00.0": SERVER, "0000:00:02.0/0000:0a:00.0": DESKTOP}


def write(root):
    for place, files in CARDS.items():
        folder = root / "devices/pci0000:00" / place
        for name, value in {**COMMON, **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{value}\n")
        for listing in root / "bus/pci/devices", root / "bus/pci/drivers/amdgpu":
            listing.mkdir(parents=True, exist_ok=True)
            (listing / folder.name).symlink_to(folder)
    (root / "bus/pci/drivers/amdgpu/unbind").touch()
    return root


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
