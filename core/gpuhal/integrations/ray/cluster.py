"""Asks every node of a running Ray cluster about its devices."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from gpuhal.conformance import Report, run
from gpuhal.host import opening
from gpuhal.host.parts import check_seconds
from gpuhal.integrations._shared import import_extra
from gpuhal.integrations.ray.fleet import Fleet, NodeReport, NodeState
from gpuhal.model.errors import GpuHalError, InputError
from gpuhal.model.snapshot import Snapshot

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})", re.ASCII)
_CONNECT_SECONDS = 5
_START_SECONDS = 20  # for Ray to start a worker on a busy node
_CONFORMANCE_SECONDS = 600


@contextlib.contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Join the cluster at `HOST:PORT`, else at RAY_ADDRESS, else the one on this machine.

    Unlike `ray.init`, it never starts a cluster.
    """
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or "auto"
    where = _ADDRESS.fullmatch(address or "")
    if address != "auto" and not (where and int(where["port"]) < 1 << 16):
        raise ValueError(f"{address!r} is not the HOST:PORT of a running Ray cluster")
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        raise ValueError("this process has joined a Ray cluster already")
    try:
        if where:  # Ray itself would go on trying for minutes
            endpoint = where["host"].strip("[]"), int(where["port"])
            socket.create_connection(endpoint, _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConnectionError(f"cannot join a Ray cluster at {address}: {_gist(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def gather(
    *plugins: str, conformance: bool = False, timeout: float = 15, wait: float | None = None
) -> Fleet:
    """A snapshot from each node of the cluster that this process has joined, all at once.

    Each node opens `plugins`, or else its own default ones, with `timeout`. A node that is
    alive has `wait` seconds to answer; by default, enough for its drivers to time out first.
    """
    check_seconds("timeout", timeout)
    if wait is None:
        wait = 2 * timeout + _START_SECONDS + (_CONFORMANCE_SECONDS if conformance else 0)
    check_seconds("wait", wait)
    if not timeout or not wait:
        raise ValueError("timeout and wait must be more than 0 seconds")
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():  # a remote call would start a cluster
        raise ValueError("join a Ray cluster first, with connected() or ray.init(address=...)")
    on_node = import_extra("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
    # It asks for no CPU, so that it runs on a node that is full.
    examine = ray.remote(num_cpus=0, max_retries=0)(_examine)
    nodes = list(_nodes(ray.nodes()))
    tasks = {
        node.node_id: examine.options(scheduling_strategy=on_node(node.node_id, soft=False)).remote(
            plugins, timeout, conformance
        )
        for node in nodes
        if node.state is not NodeState.DEAD
    }
    deadline = time.monotonic() + wait
    # A late task is left to end by its own timeouts: cancelling one as it ends can abort Ray.
    return Fleet(
        _answer(ray, node, tasks[node.node_id], deadline) if node.node_id in tasks else node
        for node in nodes
    )


def _examine(plugins: Sequence[str], timeout: float, conformance: bool) -> dict[str, str]:
    """Runs on each node. It answers in JSON, which another release of gpuhal can read."""
    try:
        with opening.open(*plugins, timeout=timeout) as host:
            snapshot = host.snapshot()
        answer = {"snapshot": snapshot.to_json(indent=None)}
        if conformance and snapshot.devices:
            answer["conformance"] = run(*plugins, timeout=timeout).to_json()
    except GpuHalError as error:
        return {"error": str(error)}
    return answer


def _nodes(records: Sequence[Mapping[str, Any]]) -> Iterator[NodeReport]:
    """Ray keeps a record of each start of a node, so the dead of a living name are past lives."""
    by_name: dict[str, list[Mapping[str, Any]]] = {}
    for record in records:
        named = record["NodeName"] not in ("", record["NodeManagerAddress"])
        by_name.setdefault(record["NodeName" if named else "NodeManagerHostname"], []).append(
            record
        )
    for name, lives in by_name.items():
        current = [record for record in lives if record["Alive"]] or lives[-1:]
        for record in current:
            node = NodeReport(
                name=name if len(current) == 1 else f"{name}/{record['NodeID'][:8]}",
                node_id=record["NodeID"],
                ray_gpus=int(record["Resources"].get("GPU", 0)),
            )
            why = record.get("DeathReasonMessage") or "Ray lists it as dead"
            yield node if record["Alive"] else evolve(node, state=NodeState.DEAD, detail=why)


def _answer(ray: Any, node: NodeReport, task: Any, deadline: float) -> NodeReport:
    try:
        answer = ray.get(task, timeout=max(0, deadline - time.monotonic()))
        if "error" in answer:
            return evolve(node, state=NodeState.ERROR, detail=answer["error"])
        report = Report.from_json(answer["conformance"]) if "conformance" in answer else None
        return evolve(node, snapshot=Snapshot.from_json(answer["snapshot"]), conformance=report)
    except ray.exceptions.GetTimeoutError:
        state, detail = NodeState.TIMEOUT, "it did not answer in time"
    except (ray.exceptions.RayError, InputError) as error:
        state, detail = NodeState.ERROR, _gist(getattr(error, "cause", error))
    if not any(it["Alive"] for it in ray.nodes() if it["NodeID"] == node.node_id):
        state, detail = NodeState.DEAD, "it died while it was being asked"
    return evolve(node, state=state, detail=detail)


def _gist(error: BaseException) -> str:
    """The line that names the cause: the last of a traceback, else the first."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if any("Traceback" in line for line in lines) else 0]
