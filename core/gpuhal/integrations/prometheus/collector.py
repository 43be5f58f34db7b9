"""Reads the host once for all the scrapes that are waiting, and never holds one for long."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import Any

from gpuhal.host.host import Host
from gpuhal.host.parts import check_timeout, known_names
from gpuhal.integrations._shared import import_extra
from gpuhal.integrations.prometheus import dcgm
from gpuhal.integrations.prometheus.series import (
    READ_COMPLETE,
    READ_DURATION,
    Series,
    name_series,
    native_series,
)
from gpuhal.model.metrics import METRICS
from gpuhal.model.snapshot import DeviceSnapshot, Snapshot, identity_fields
from gpuhal.model.text import printable

DEFAULT_METRICS = (
    *(spec.name for spec in METRICS.values() if spec.cheap),
    "pcie_replays_count",
    "sm_active_ratio",
    "sm_occupancy_ratio",
    "tensor_active_ratio",
    "dram_active_ratio",
)
DEFAULT_ADDRESS, DEFAULT_PORT = "127.0.0.1", 9400
DEFAULT_TIMEOUT_SECONDS = 5  # with the grace, inside the 10 s that Prometheus gives a scrape
_GRACE_SECONDS = 2  # for an isolated host to report the device that used up the timeout


class Collector:
    """A `prometheus_client` collector for a host, which stays the caller's to close.

    It reads `metrics`, or else `DEFAULT_METRICS` and the open plugins' own cheap ones.
    `dcgm_names` adds dcgm-exporter's series. A device has `timeout` seconds to answer.
    """

    def __init__(
        self,
        host: Host,
        metrics: Iterable[str] | None = None,
        *,
        dcgm_names: bool = False,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._client = import_extra("prometheus_client", "prometheus")
        check_timeout(timeout)
        catalogue = host.metric_catalogue
        if metrics is None:
            metrics = [*DEFAULT_METRICS, *(it.name for it in catalogue.values() if it.cheap)]
        names = known_names("metric", metrics, catalogue)
        self._naming = name_series(catalogue[name] for name in names)
        self._names = tuple(dict.fromkeys([*names, *(dcgm.FIELDS if dcgm_names else ())]))
        self._host = host
        self._dcgm_names = dcgm_names
        self._timeout = timeout
        self._lock = threading.Lock()
        self._read: concurrent.futures.Future[list[Series]] | None = None
        self._read_deadline = 0.0

    def describe(self) -> list[Any]:
        """Nothing, so that registering the collector does not read the devices."""
        return []

    def collect(self) -> list[Any]:
        families: dict[str, Any] = {}
        for (name, meaning, kind), labels, value in self._series():
            if name not in families:
                families[name] = self._client.Metric(name, printable(meaning), kind)
            texts = {label: printable(it) for label, it in labels.items() if it not in (None, "")}
            sample = f"{name}_total" if kind == "counter" else name
            families[name].add_sample(sample, texts, float(value))
        return list(families.values())

    def _series(self) -> list[Series]:
        with self._lock:
            if self._read is None or self._read.done():
                self._read = concurrent.futures.Future()
                self._read_deadline = time.monotonic() + self._timeout + _GRACE_SECONDS
                # A daemon, unlike an executor's thread: exit must not wait for a hung driver.
                threading.Thread(target=self._fill, args=(self._read,), daemon=True).start()
            read, deadline = self._read, self._read_deadline
        if concurrent.futures.wait([read], max(0, deadline - time.monotonic())).done:
            return read.result()
        return [*native_series(self._unread(), self._naming), Series(READ_COMPLETE, {}, 0)]

    def _fill(self, read: concurrent.futures.Future[list[Series]]) -> None:
        try:
            start = time.monotonic()
            snapshot = self._host.snapshot(self._names, timeout=self._timeout)
            series = [
                Series(READ_DURATION, {}, time.monotonic() - start),
                Series(READ_COMPLETE, {}, 1),
                *native_series(snapshot, self._naming),
                *(dcgm.dcgm_series(snapshot) if self._dcgm_names else ()),
            ]
        except BaseException as error:
            read.set_exception(error)
        else:
            read.set_result(series)

    def _unread(self) -> Snapshot:
        """The devices with no readings and unknown health, for a host that hangs in-process."""
        return Snapshot(
            taken_at=datetime.now(timezone.utc),
            plugins=self._host.plugins,
            devices=tuple(DeviceSnapshot(**identity_fields(it.info)) for it in self._host.devices),
        )


@contextlib.contextmanager
def serving(
    collector: Collector, *, address: str = DEFAULT_ADDRESS, port: int = DEFAULT_PORT
) -> Iterator[str]:
    """Answer scrapes from threads until the block ends. Gives the URL; port 0 takes a free one."""
    if not 0 <= port <= 65535:
        raise ValueError(f"a port is 0 to 65535, not {port}")
    if not address:
        raise ValueError("the address is empty; 0.0.0.0 is every address")
    client = import_extra("prometheus_client", "prometheus")
    registry = client.CollectorRegistry()
    registry.register(collector)
    try:
        server, thread = client.start_http_server(port, address, registry)
    except OSError as error:
        raise OSError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
    try:
        yield f"http://{f'[{address}]' if ':' in address else address}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
