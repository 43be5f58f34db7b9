"""The process in which the rules run. It says what it is at, so that a hang can be blamed."""

from __future__ import annotations

import contextlib
import faulthandler
import heapq
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, get_args

from gpuhal.conformance.bench import Bench
from gpuhal.conformance.plan import LISTING_PARTITIONS, STARTING, Task, Undo, tasks_for
from gpuhal.conformance.rule import Stage
from gpuhal.conformance.rules import RULES
from gpuhal.host.loading import load
from gpuhal.model.enums import PluginState
from gpuhal.model.errors import GpuHalError
from gpuhal.model.records import DeviceInfo


class _Orphaned(BaseException):
    """The supervisor has gone. Unwinding puts settings back and ends the load."""


def main(descriptor: int, lifeline: int) -> None:
    faulthandler.enable(all_threads=False)
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    connection = Connection(descriptor)

    def tell(*message: Any) -> None:
        try:
            connection.send(message)
        except OSError:
            raise _Orphaned from None

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Orphaned

    signal.signal(signal.SIGTERM, unwind)  # a service manager signals every process at once
    options, job, arguments = connection.recv()
    threading.Thread(target=_end_with, args=(lifeline, options.timeout), daemon=True).start()
    bench = Bench(options, tell)
    with contextlib.suppress(_Orphaned):
        work: Callable[..., None] = _check if job == "check" else _restore
        work(bench, *arguments)
        tell("finished")
        bench.close()
    os._exit(0)  # a plugin's leaked threads must not hold the run up


def _end_with(lifeline: int, grace_seconds: float) -> None:
    os.read(lifeline, 1)
    time.sleep(grace_seconds)
    os._exit(1)


def _check(bench: Bench, settled: Collection[Task], devices: Sequence[DeviceInfo]) -> None:
    """A later child is told what is `settled`, and which `devices` the first one found."""
    options = bench.options
    early = [it for it in tasks_for(options, ()) if RULES[it.rule].stage == "start"]
    _side_by_side(bench, [task for task in early if task not in settled and task != STARTING])
    bench.tell("at", STARTING)
    _refuse_bad_arguments(bench)
    if not devices:
        devices = tuple(_inventory(bench, settled))
        bench.tell("inventory", bench.host.plugins, devices)
    bench.parents = {device.id: device.parent_id for device in devices}
    _side_by_side(bench, [] if STARTING in settled else [STARTING])
    left = [task for task in tasks_for(options, devices) if task not in settled]
    for stage in get_args(Stage)[1:] if devices else ():
        tasks = [task for task in left if RULES[task.rule].stage == stage]
        by_rule = [list(same) for _, same in itertools.groupby(tasks, lambda task: task.rule)]
        for batch in [tasks] if stage == "read" else by_rule:
            _side_by_side(bench, batch)


def _inventory(bench: Bench, settled: Collection[Task]) -> Iterator[DeviceInfo]:
    for chip in bench.host.devices:
        yield chip.info
        if (listing := Task(LISTING_PARTITIONS, chip.info.id)) not in settled:
            bench.tell("at", listing)
            with contextlib.suppress(GpuHalError):  # the rules report it
                yield from [partition.info for partition in chip.partitions()]


def _refuse_bad_arguments(bench: Bench) -> None:
    """A user's mistake in a plugin's argument is no verdict on the plugin."""
    failed = {it.name for it in bench.host.plugins if it.state == PluginState.FAILED}
    for spec in bench.specs:
        if spec.name in failed and spec.named and not spec.problem:
            started = load(spec).started
            if started.bad_input and started.status:
                bench.tell("bad_input", started.status.detail)


def _side_by_side(bench: Bench, tasks: Iterable[Task]) -> None:
    """Run each task up to its next wait, always taking the one that has been due longest."""
    due = [(0.0, n, it, RULES[it.rule].judge(bench, it.device)) for n, it in enumerate(tasks)]
    with contextlib.ExitStack() as unwinding:
        for *_, steps in due:
            unwinding.callback(steps.close)
        while due:
            when, order, task, steps = heapq.heappop(due)
            if (pause := when - time.monotonic()) > 0:
                bench.tell("waiting", pause)
                time.sleep(pause)
            bench.tell("at", task)
            try:
                seconds = next(steps)
            except StopIteration as end:
                bench.tell("result", end.value)
            else:
                heapq.heappush(due, (time.monotonic() + seconds, order, task, steps))


def _restore(bench: Bench, change: Undo) -> None:
    bench.tell("waiting", 0)
    with contextlib.suppress(Exception):  # the supervisor reports what is left
        bench.put_back(*change)
        bench.tell("restored", change)
