"""The units of work that the supervisor and its child agree on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuhal.conformance.options import Options
from gpuhal.model.records import DeviceInfo
from gpuhal.model.settings import SettingValue


class Task(NamedTuple):
    rule: str
    device: str | None


class Undo(NamedTuple):
    """A setting's earlier value; None for one that can only be reset."""

    device: str
    name: str
    value: SettingValue | None


STARTING = Task("PLG-002", None)  # part of every run, since nothing can be judged without it
LISTING_PARTITIONS = "PAR-001"  # takes the blame if that hangs or crashes


def all_tasks(options: Options, devices: Sequence[DeviceInfo]) -> list[Task]:
    """Each chosen rule with each of its subjects, in the order of the report."""
    from gpuhal.conformance.rules import RULES

    subjects: dict[str, Sequence[str | None]] = {
        "plugin": [None],
        "device": list(dict.fromkeys(device.id for device in devices)),
        "chip": [device.id for device in devices if device.parent_id is None],
    }
    chosen = [rule for id, rule in RULES.items() if id in options.rules or id == STARTING.rule]
    return [Task(rule.id, subject) for rule in chosen for subject in subjects[rule.scope]]


def tasks_for(options: Options, devices: Sequence[DeviceInfo]) -> list[Task]:
    """Those of all the tasks that the options let run."""
    from gpuhal.conformance.rules import RULES

    return [it for it in all_tasks(options, devices) if not options.why_not(RULES[it.rule].stage)]
