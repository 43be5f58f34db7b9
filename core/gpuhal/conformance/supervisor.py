"""Runs the rules in a child process, and in another whenever one hangs or crashes."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from gpuhal.conformance.interruption import deferred_signals
from gpuhal.conformance.options import Options
from gpuhal.conformance.plan import STARTING, Task, Undo, tasks_for
from gpuhal.conformance.process import Child, kill_group
from gpuhal.conformance.report import Result, Verdict
from gpuhal.conformance.rule import Failure
from gpuhal.conformance.rules import RULES
from gpuhal.model.errors import InputError
from gpuhal.model.records import DeviceInfo, PluginStatus
from gpuhal.model.text import printable

Progress = Callable[[int, int], object]

# Each hang costs a whole timeout and each crash a new start, so a device is given up at last.
_MOST = {"hangs": 3, "crashes": 8}
_RESTORE_TRIES = 2


class Supervisor:
    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self.plugins: tuple[PluginStatus, ...] = ()
        self.devices: tuple[DeviceInfo, ...] = ()
        self.results: dict[Task, Result] = {}
        self.problems: list[str] = []
        self._options = options
        self._progress = progress
        self._tasks: list[Task] = []
        self._at: Task | None = None
        self._finished = False
        self._troubles: Counter[tuple[str | None, str]] = Counter()
        self._changes: list[Undo] = []
        self._loads: set[int] = set()

    def run(self) -> None:
        with deferred_signals() as interrupted:
            while not self._finished and not interrupted():
                self._run_child(interrupted)
            for problem in self.problems if interrupted() else ():  # no report will carry them
                print(f"gpuhal: {printable(problem)}", file=sys.stderr, flush=True)

    def _run_child(self, interrupted: Callable[[], bool]) -> None:
        self._at = None
        child = Child(self._options, "check", (set(self.results), self.devices))
        try:
            for message in child.messages(interrupted):
                self._take(*message)
                if self._finished:
                    return child.let_exit()
            if not interrupted():
                self._blame(child)
        finally:
            for message in child.stop():
                self._note_change(*message)
            while self._loads:
                kill_group(self._loads.pop())
            self._restore()

    def _take(self, kind: str, *values: Any) -> None:
        if kind == "at":
            self._at = values[0]
        elif kind == "result":
            self._record(values[0])
        elif kind == "inventory":
            self.plugins, self.devices = values
            self._tasks = tasks_for(self._options, self.devices)
        elif kind == "bad_input":
            raise InputError(values[0])
        elif kind == "finished":
            self._finished = True
        else:
            self._note_change(kind, *values)

    def _note_change(self, kind: str, *values: Any) -> None:
        if kind == "changing":
            self._changes.append(values[0])
        elif kind == "restored" and values[0] in self._changes:
            self._changes.remove(values[0])
        elif kind == "load_started":
            self._loads.add(values[0])
        elif kind == "load_ended":
            self._loads.discard(values[0])

    def _record(self, result: Result) -> None:
        self.results[Task(result.rule, result.device)] = result
        if self._progress and self._tasks:
            self._progress(len(self.results), len(self._tasks))

    def _blame(self, child: Child) -> None:
        task, fate = self._at, child.fate()
        if task is None:
            self.problems.append(f"the process that runs the rules did not start: {fate}")
            self._finished = True
            return
        trouble = "hangs" if child.hung else "crashes"
        cause = (
            "a call that blocks in the plugin or the driver, or too short a timeout"
            if child.hung
            else "a wrong signature, structure or handle in a native call, or a bug in the driver"
        )
        self._record(RULES[task.rule].failed(task.device, Failure("an answer", fate, cause)))
        self._finished = task == STARTING
        self._troubles[task.device, trouble] += 1
        if self._troubles[task.device, trouble] == _MOST[trouble]:
            why = f"given up after {_MOST[trouble]} {trouble}"
            self.problems.append(f"{task.device or 'the plugin'} was {why}")
            for left in self._tasks:
                if left.device == task.device and left not in self.results:
                    self._record(Result(*left, Verdict.NOT_RUN, why))

    def _restore(self) -> None:
        # One child each, so that a setting that hangs does not keep the others changed.
        for change in self._changes[::-1] * _RESTORE_TRIES:
            if change in self._changes:
                child = Child(self._options, "restore", (change,))
                try:
                    for message in child.messages():
                        self._note_change(*message)
                finally:
                    child.stop()
        while self._changes:
            device, name, value = self._changes.pop()
            remedy = "reset it" if value is None else f"set it to {value}"
            self.problems.append(f"{name} on {device} could not be restored: {remedy}")
