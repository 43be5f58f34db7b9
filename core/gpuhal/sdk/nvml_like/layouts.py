"""The structs that NVML and its imitators share."""

from __future__ import annotations

from ctypes import Structure, c_char, c_double, c_uint, c_ulonglong, c_void_p

from gpuhal.model.errors import InvalidReading
from gpuhal.model.pci import PciAddress


class Memory(Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class MemoryV2(Structure):
    _fields_ = (
        ("version", c_uint),
        ("total", c_ulonglong),
        ("reserved", c_ulonglong),
        ("free", c_ulonglong),
        ("used", c_ulonglong),
    )


class Utilization(Structure):
    _fields_ = (("gpu", c_uint), ("memory", c_uint))


class PciInfo(Structure):
    _fields_ = (
        ("short_text", c_char * 16),
        ("domain", c_uint),
        ("bus", c_uint),
        ("device", c_uint),
        ("device_and_vendor_id", c_uint),
        ("subsystem_id", c_uint),
        ("text", c_char * 32),
    )

    def address(self) -> PciAddress:
        # The numbers have the whole domain, which the short text may not; only text has a function.
        function = (self.text or self.short_text).partition(b".")[2]
        try:
            return PciAddress(self.domain, self.bus, self.device, int(function or 0))
        except ValueError as error:
            raise InvalidReading(f"the driver's PCI address is impossible: {error}") from None


class EventData(Structure):
    _fields_ = (
        ("device", c_void_p),
        ("type", c_ulonglong),
        ("data", c_ulonglong),
        ("gpu_instance", c_uint),
        ("compute_instance", c_uint),
    )


class GpmSupport(Structure):
    _fields_ = (("version", c_uint), ("supported", c_uint))


class GpmSlot(Structure):
    _fields_ = (("id", c_uint), ("status", c_uint), ("value", c_double), ("names", c_void_p * 3))


class GpmQuery(Structure):
    """Libraries differ in their number of slots, 98 to 477 so far: this has room for any."""

    _fields_ = (
        ("version", c_uint),
        ("count", c_uint),
        ("earlier", c_void_p),
        ("later", c_void_p),
        ("slots", GpmSlot * 1024),
    )
