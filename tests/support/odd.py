"""A plugin with awkward devices, named by the JSON list in its argument.

Each has a narrow link, a power brake if its name is `braked`, and a process that shares its name.
"""

import json

import gpuhal
from gpuhal import sdk


class OddDevice(sdk.BaseDevice):
    def __init__(self, number, name):
        super().__init__()
        self.number, self.name = number, name

    def identify(self):
        uuid = f"GPU-00000000-0000-0000-0000-{self.number:012}"
        address = gpuhal.PciAddress(0, self.number + 1)
        return gpuhal.DeviceInfo(uuid=uuid, name=self.name, pci_address=address)

    def rows(self):
        return [sdk.Row(lambda: 40, {"temperature_celsius": 1})]

    def processes(self):
        return [gpuhal.Process(7, None, name=self.name)]

    def facts(self):
        return {"brand": lambda: self.name}

    def findings(self):
        yield gpuhal.Finding.standard("pcie_narrow", self.name)
        if self.name == "braked":
            yield gpuhal.Finding.standard("power_brake")


@sdk.hookimpl
def gpuhal_describe():
    return sdk.PluginInfo(vendor="odd", api=(1, 0), automatic=False)


@sdk.hookimpl
def gpuhal_open(argument):
    names = json.loads(argument or "[]")
    return sdk.BaseBackend([OddDevice(*each) for each in enumerate(names)], detail=" ".join(names))
