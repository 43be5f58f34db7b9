"""The host's handle on one plugin."""

from __future__ import annotations

from collections.abc import Mapping

from attrs import define, evolve, field

from gpuhal.host.lifetime import Gate
from gpuhal.host.requests import Channel, Ref
from gpuhal.model.enums import HealthState
from gpuhal.model.health import Finding, Health, HealthOverrides
from gpuhal.model.metrics import MetricSpec
from gpuhal.model.settings import SettingSpec


@define(eq=False)
class Plugin:
    name: str
    channel: Channel
    gate: Gate
    writable: bool
    overrides: HealthOverrides
    catalogue: Mapping[str, MetricSpec]  # the whole host's
    settings: Mapping[str, SettingSpec]
    snapshot_metrics: tuple[str, ...]

    # A worker's memory of Xids ends with it, so each is kept here beside the worker's number.
    _xids: dict[tuple[int, str], dict[str, tuple[int, Finding]]] = field(factory=dict, init=False)

    def judge(self, ref: Ref, health: Health, worker: int) -> Health:
        """The plugin's verdict, with what only the host knows, under the caller's overrides.

        `worker` is the channel's count of restarts from before the verdict was asked for.
        """
        if self.channel.isolated:
            known = {finding.code for finding in health.findings}
            trouble = self.channel.trouble(ref)
            extra = self._xids_of_earlier_workers(ref, health, worker)
            extra += Health.from_error(trouble).findings if trouble else ()
            if added := [finding for finding in extra if finding.code not in known]:
                judged = Health.of([*health.findings, *added])
                still_failed = health.state == HealthState.FAILED
                health = evolve(judged, state=health.state) if still_failed else judged
        return health.with_overrides(self.overrides) if self.overrides else health

    def remember_xid(self, ref: Ref, code: int, worker: int) -> None:
        """Keep one that a waiter was given, in case the worker ends before health is asked."""
        if self.channel.isolated:
            key, finding = (ref.position, ref.id), Finding.standard(f"xid_{code}")
            self._xids[key] = self._xids.get(key, {}) | {finding.code: (worker, finding)}

    def forget_xids(self, ref: Ref) -> None:
        """Forget those of the chip, and those that its partitions took from it."""
        for key in list(self._xids):
            if key[0] == ref.position:
                self._xids.pop(key, None)

    def _xids_of_earlier_workers(self, ref: Ref, health: Health, worker: int) -> list[Finding]:
        key = ref.position, ref.id
        current, seen = self.channel.restarts, self._xids.get(key, {})
        now = {it.code: (worker, it) for it in health.findings if it.code.startswith("xid_")}
        earlier = {code: entry for code, entry in seen.items() if entry[0] != current}
        unanswered = any(it.code in ("unresponsive", "unreadable") for it in health.findings)
        known = self._xids[key] = (seen if unanswered else earlier) | now
        return [finding for _, finding in known.values()]
