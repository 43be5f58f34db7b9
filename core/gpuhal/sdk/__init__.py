"""For plugin authors. Records and errors come from `gpuhal` itself."""

from gpuhal.model.text import decode_saved
from gpuhal.model.version import API_VERSION
from gpuhal.sdk import sysfs
from gpuhal.sdk.clibrary import CLibrary, Out, Text
from gpuhal.sdk.device import BaseBackend, BaseDevice
from gpuhal.sdk.events import EventQueue
from gpuhal.sdk.hooks import PluginInfo, hookimpl
from gpuhal.sdk.parts import SysfsTopology, TableClock, TableMemory
from gpuhal.sdk.rows import KIB, MEGA, MIB, MICRO, MILLI, PERCENT, Field, FileValue, Group, Row
from gpuhal.sdk.settings import Setting, SettingTable
from gpuhal.sdk.table import ReadTable

__all__ = [
    "API_VERSION",
    "KIB",
    "MEGA",
    "MIB",
    "MICRO",
    "MILLI",
    "PERCENT",
    "BaseBackend",
    "BaseDevice",
    "CLibrary",
    "EventQueue",
    "Field",
    "FileValue",
    "Group",
    "Out",
    "PluginInfo",
    "ReadTable",
    "Row",
    "Setting",
    "SettingTable",
    "SysfsTopology",
    "TableClock",
    "TableMemory",
    "Text",
    "decode_saved",
    "hookimpl",
    "sysfs",
]
