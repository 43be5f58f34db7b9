"""What a rule is, and how its check becomes a result.

A check returns (perhaps with a note), or raises. One that must wait is a generator and yields the
seconds, so that all devices and rules share their waiting, and one thread makes every call.
"""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from attrs import frozen

from gpuhal.conformance.report import Result, Verdict
from gpuhal.host.blame import place_of
from gpuhal.model.enums import Capability, Reason
from gpuhal.model.errors import GpuHalError, NoData, NoPermission, NotSupported

if TYPE_CHECKING:
    from gpuhal.conformance.bench import Bench

Steps = Generator[float, None, Any]
Check = TypeVar("Check", bound=Callable[..., Any])

# In the order in which they run. The `read` rules run side by side, and the others one by one.
Stage = Literal["start", "read", "lifetime", "active", "load", "write"]
# `device` takes in partitions, and `chip` does not.
Scope = Literal["plugin", "device", "chip"]

_RETRY_SECONDS = 0.05

_CAUSES = {
    Reason.INVALID: "a wrong scale, or a driver's placeholder passed on as a value",
    Reason.DEVICE_LOST: "the device has left the bus or needs a reset",
    Reason.TIMEOUT: "the driver is stuck, or needs a longer timeout",
    Reason.DRIVER_ERROR: "a bug in the plugin, or a driver's code that it does not translate",
}

DEFINED: dict[str, Rule] = {}


class Failure(Exception):
    def __init__(self, expected: str, seen: object, cause: str = "") -> None:
        super().__init__(expected, seen)
        self.expected, self.seen, self.cause = expected, str(seen), cause

    @classmethod
    def from_error(cls, what: str, error: GpuHalError) -> Failure:
        seen = f"{type(error).__name__}: {error.detail}{place_of(error.__cause__)}"
        return cls(what, seen, _CAUSES.get(error.reason, ""))


class NotRun(Exception):
    """The rule cannot be judged in this run, through no fault of the plugin or the card."""


def expect(holds: object, expected: str, seen: object, cause: str = "") -> None:
    if not holds:
        raise Failure(expected, seen, cause)


def expect_error(kind: type[Exception], occasion: str, call: Callable[[], object]) -> None:
    try:
        seen = f"it gave {reprlib.repr(call())}"
    except kind:
        return
    except Exception as error:
        seen = f"{type(error).__name__}: {error}"
    raise Failure(f"{kind.__name__} for {occasion}", seen)


@frozen
class Rule:
    """`cause` is the likely cause of a failure that names none of its own.

    A rule that a busy neighbour can upset has several `tries`, and fails only if all do.
    """

    id: str
    sentence: str
    cause: str
    check: Callable[..., Any]
    scope: Scope
    stage: Stage
    needs: Capability | None
    tries: int

    def judge(self, bench: Bench, device_id: str | None) -> Generator[float, None, Result]:
        try:
            note = yield from self._try(bench, device_id)
            return Result(self.id, device_id, Verdict.PASSED, note or "")
        except NotSupported as error:
            return Result(self.id, device_id, Verdict.UNSUPPORTED, error.detail)
        except (NoPermission, NoData) as error:
            return Result(self.id, device_id, Verdict.NOT_RUN, f"{error.reason}: {error.detail}")
        except NotRun as why:
            return Result(self.id, device_id, Verdict.NOT_RUN, str(why))
        except Failure as failure:
            return self.failed(device_id, failure)
        except GpuHalError as error:
            return self.failed(device_id, Failure.from_error("every call to succeed", error))
        except Exception as error:
            seen = f"{type(error).__name__}: {error}{place_of(error)}"
            cause = "the plugin gave a value of the wrong type, or a name that it does not declare"
            return self.failed(device_id, Failure("results of the documented types", seen, cause))

    def failed(self, device_id: str | None, failure: Failure) -> Result:
        account = {"expected": failure.expected, "seen": failure.seen}
        return Result(
            self.id, device_id, Verdict.FAILED, **account, cause=failure.cause or self.cause
        )

    def _try(self, bench: Bench, device_id: str | None) -> Steps:
        for _ in range(self.tries - 1):
            try:
                return (yield from self._once(bench, device_id))
            except Failure as failure:
                if failure.cause in _CAUSES.values():  # no neighbour explains an error
                    raise
            yield _RETRY_SECONDS
        return (yield from self._once(bench, device_id))

    def _once(self, bench: Bench, device_id: str | None) -> Steps:
        if device_id is None:
            outcome = self.check(bench)
        else:
            device = bench.device(device_id)
            if self.needs and self.needs not in device.capabilities:
                raise NotSupported(f"the device does not declare {self.needs}")
            outcome = self.check(device, bench)
        return (yield from outcome) if inspect.isgenerator(outcome) else outcome


def rule(
    id: str,
    sentence: str,
    *,
    cause: str,
    scope: Scope = "device",
    stage: Stage = "read",
    needs: Capability | None = None,
    tries: int = 1,
) -> Callable[[Check], Check]:
    """Define a rule. Its check takes `(device, bench)`, or `(bench)` if the scope is `plugin`."""

    def define(check: Check) -> Check:
        assert id not in DEFINED, f"{id} is taken"
        DEFINED[id] = Rule(id, sentence, cause, check, scope, stage, needs, tries)
        return check

    return define
