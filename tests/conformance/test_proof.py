"""Every rule catches a deliberately broken plugin, and passes the same plugin when it is sound."""

from functools import partial
from pathlib import Path

import pytest

from gpuhal import conformance
from gpuhal.conformance import specification
from gpuhal.conformance.rules import RULES
from support.broken import FAULTS, ORDER, OWN_PLUGINS


def batch_of(fault):
    """Faults in devices share a run with their chapter; a fault of a whole plugin runs alone."""
    return fault.name if RULES[fault.rule].scope == "plugin" else fault.rule[:3]


@pytest.fixture(scope="module")
def check(acme, load_command, tmp_path_factory):
    folders = iter([tmp_path_factory.mktemp("run") for _ in range(len(FAULTS))])

    def run(names, load_seconds=600, **options):
        folder = next(folders)
        (folder / "order.toml").write_text(ORDER)
        return conformance.run(
            *(name if name in OWN_PLUGINS else f"acme:{name}@{folder}" for name in names),
            load=load_command(folder, load_seconds),
            allow_writes=True,
            require=["processes", "energy_joules"],
            expect=folder / "order.toml",
            timeout=60,
            **options,
        )

    return run


@pytest.fixture(scope="module")
def report_of(check, run_ahead):
    batches = {}
    for fault in FAULTS:
        batches.setdefault(batch_of(fault), []).append(fault)
    return run_ahead(
        {
            batch: partial(check, [it.name for it in faults], 1, only={it.rule for it in faults})
            for batch, faults in batches.items()
        }
    )


def test_every_rule_has_a_broken_plugin():
    assert {fault.rule for fault in FAULTS} == set(RULES)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.rule}-{fault.name}")
def test_the_rule_catches_its_broken_plugin(report_of, fault):
    report = report_of(batch_of(fault))
    position = [it for it in FAULTS if batch_of(it) == batch_of(fault)].index(fault)
    chips = [device.id for device in report.devices if device.parent_id is None]
    subject = None if RULES[fault.rule].scope == "plugin" else chips[2 * position]
    (result,) = (it for it in report.results if (it.rule, it.device) == (fault.rule, subject))
    assert result.verdict == "failed", result
    assert fault.words in f"{result.expected} {result.seen}", result
    assert result.expected and result.seen and result.cause
    assert not report.passed


def test_the_sound_plugin_passes_every_rule_and_loses_no_data(check, tmp_path_factory):
    report = check(["sound"])
    assert report.passed, report.to_text()
    assert {result.rule for result in report.results if result.verdict == "passed"} == set(RULES)
    assert not list(tmp_path_factory.getbasetemp().glob("run*/cleared"))


def test_a_card_beside_a_restless_job_passes(acme):
    report = conformance.run("acme:beside_a_job", active=True, timeout=60)
    assert report.passed, report.to_text()
    passed = {
        it.rule for it in report.results if it.verdict == "passed" and it.device == "beside_a_job/0"
    }
    assert {"MEM-002", "MEM-003", "CLK-004", "PWR-004", "RUN-001", "RUN-002"} <= passed


def test_the_rules_page_is_current():
    assert (Path(__file__).parents[2] / "docs/rules.md").read_text() == specification.page()
