"""Every error that gpuhal raises for a device, a plugin or an input file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from gpuhal.model.enums import Reason

if TYPE_CHECKING:
    from gpuhal.model.records import PluginStatus


class GpuHalError(Exception):
    """The base of all errors. The host fills in `device`, so a plugin need not."""

    reason: ClassVar[Reason] = Reason.DRIVER_ERROR

    def __init__(
        self,
        message: str = "",
        *,
        device: str | None = None,
        call: str | None = None,
        code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message or self.reason.replace("_", " ")
        self.device = device
        self.call = call
        self.code = code

    @property
    def detail(self) -> str:
        """The message with the native call and its code, but without the device."""
        if self.call is None:
            return self.message
        returned = "" if self.code is None else f" returned {self.code}"
        return f"{self.message} ({self.call}{returned})"

    def __str__(self) -> str:
        return self.detail if self.device is None else f"{self.device}: {self.detail}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, so that subclasses with other arguments cross a process boundary too.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class NotSupported(GpuHalError):
    """The device or its driver cannot do this."""

    reason = Reason.NOT_SUPPORTED


class NoPermission(GpuHalError):
    """The caller may not do this, or the host was not opened as writable."""

    reason = Reason.NO_PERMISSION


class DeviceLost(GpuHalError):
    """The device has left the bus or needs a reset."""

    reason = Reason.DEVICE_LOST


class DeviceTimeout(GpuHalError):
    """The driver did not answer in time."""

    reason = Reason.TIMEOUT


class NoData(GpuHalError):
    """There is nothing to report yet, as for a rate with no interval."""

    reason = Reason.NO_DATA


class InvalidReading(GpuHalError):
    """The driver gave a physically impossible value."""

    reason = Reason.INVALID


class DriverError(GpuHalError):
    """Any other failure of a driver or a plugin."""


class OutOfMemory(DriverError):
    """An allocation did not fit."""


class Closed(GpuHalError):
    """The object was closed, or belongs to the process that this one was forked from."""


class InputError(GpuHalError, ValueError):
    """A file or a plugin's argument cannot be read. The message names it and the cause."""


class NoSuchDevice(GpuHalError, LookupError):
    """A key matches no device, or more than one."""


class PluginError(GpuHalError):
    """A plugin that was asked for by name did not start."""

    def __init__(self, status: PluginStatus) -> None:
        super().__init__(f"plugin {status.name} did not start ({status.state}): {status.detail}")
        self.status = status


class NoDriver(GpuHalError):
    """Raised by a plugin's `gpuhal_open` when its driver is absent. Say what was looked for."""


ERROR_FOR_REASON: dict[Reason, type[GpuHalError]] = {
    error.reason: error
    for error in (
        NotSupported,
        NoPermission,
        DeviceLost,
        DeviceTimeout,
        NoData,
        InvalidReading,
        DriverError,
    )
}


def as_gpuhal_error(error: BaseException) -> GpuHalError:
    """Anything that a plugin raises, as one of our errors."""
    if isinstance(error, GpuHalError):
        return error
    wrapped = DriverError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a misspelt name, suggesting the nearest known one."""
    import difflib

    text, choices = str(name), sorted(known)
    longer = sorted((each for each in choices if text and each.startswith(text)), key=len)
    nearest = longer[:1] or difflib.get_close_matches(text, choices, n=1, cutoff=0.5)
    if nearest:
        return ValueError(f"unknown {kind} {text!r}; did you mean {str(nearest[0])!r}?")
    hint = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 12 else ""
    return ValueError(f"unknown {kind} {text!r}{hint}")
