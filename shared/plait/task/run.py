"""Runs one task of a job, the same way under a worker and in a unit test."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from plait.background import in_background
from plait.collective import Group
from plait.federation import FederatedTable
from plait.federation.pooling.protection import about, choose_protection
from plait.figures import flow_diagram
from plait.policy import OPEN, Policy
from plait.readers import Source
from plait.secure import Member
from plait.spec.part import Sums
from plait.task import results
from plait.task.host import Host
from plait.task.registry import Algorithm
from plait.task.task import Task

MODEL_FILE = "model.json"
MODEL_FORMAT = 1


def member_of(
    site: str, policy: Policy, source: Source | None, sums: Sums, job: Mapping[str, Any]
) -> Member:
    """How a task joins its group. `job` is all that the ranks must have been told alike."""
    digest = hashlib.sha256(json.dumps([sums, job], sort_keys=True, default=repr).encode())
    seal = policy != OPEN or sums == "secure"
    return Member(site, digest.digest(), about(policy, source), seal=seal)


def run_task(
    algorithm: Algorithm,
    params: Mapping[str, Any],
    *,
    group: Group,
    host: Host,
    data: FederatedTable | None,
    seed: int,
    checkpoint_seconds: float,
    policy: Policy = OPEN,
    sums: Sums = "plain",
) -> bytes | None:
    """Rank 0 gets the result document, once every rank has finished.

    Unless `sums` is plain, the ranks must have joined as `member_of` says.
    """
    parsed = algorithm.parse(params)
    discloses = algorithm.discloses
    disclosed = discloses(parsed) if callable(discloses) else discloses
    if disclosed and data is not None:
        data.disclose(disclosed)
    is_able = algorithm.secure(parsed) if callable(algorithm.secure) else algorithm.secure
    _protect(group, host, data, policy, sums, is_able)
    task = Task(group, host, data, seed, checkpoint_seconds)
    group.channels.record = lambda kind, name, value: host.record(
        kind, name, results.to_plain(value)
    )
    result = algorithm(task, parsed)
    if data is not None and (flow := data.flow()) and isinstance(result, Mapping | None):
        result = {**(result or {}), "flow": (result or {}).get("flow", flow)}
        if group.rank == 0:
            with task.artifact("flow.svg") as sink:
                sink.write(flow_diagram(flow))
    document = results.encode(result) if group.rank == 0 else None
    stored = None
    if document is not None and algorithm.predict is not None:
        head = {"format": MODEL_FORMAT, "algorithm": algorithm.name, "version": algorithm.version}
        model = results.encode(head | {"result": result if task.model is None else task.model})
        stored = in_background(partial(_store_model, task, model))
    group.meet("the end of the algorithm")
    if stored is not None:
        stored.result()
    return document


def _store_model(task: Task, model: bytes) -> None:
    with task.artifact(MODEL_FILE) as sink:
        sink.write(model)


def _protect(
    group: Group,
    host: Host,
    data: FederatedTable | None,
    policy: Policy,
    sums: Sums,
    is_able: bool | None,
) -> None:
    """Make the sums secure where that is asked for and possible."""
    obstacle = None
    if data is not None and data.axis == "columns":
        obstacle = "the dataset is split by columns"
    elif is_able is False:
        obstacle = "the algorithm, with these params, sends more than sums"
    protection = choose_protection(sums, group.members, group.rank, policy, obstacle, bool(is_able))
    report_plain = partial(host.report_sums, "plain")
    host.report_sums("secure" if protection.is_masked else "plain")
    if protection.is_enforced:
        group.enter_secure_mode()
    elif protection.is_masked:
        group.on_plain_send = lambda _: report_plain()
    if data is not None:
        data.gate.protect(protection, report_plain)
