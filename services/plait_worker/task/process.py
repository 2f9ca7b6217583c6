"""The main function of a task's process: read the setup, run the algorithm, report the outcome."""

import hashlib
import logging
import signal
import socket
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module

from plait.api.work import JobTerms, Outcome, Review, Start
from plait.background import in_background
from plait.collective import Group, join
from plait.errors import DataError, InputError
from plait.federation import FederatedTable
from plait.policy import OPEN, Policy
from plait.readers import FileSource, Source, source_of_part
from plait.readers.paths import is_out_of_memory, out_of_memory
from plait.secure import load_key
from plait.spec.part import Part, location_of
from plait.spec.sources import load_queries
from plait.task import Algorithm, run_task
from plait_worker.messages import TaskSetup
from plait_worker.site_database import SiteDatabase
from plait_worker.task import environment
from plait_worker.task.checkpoints import CheckpointSeal, OwnStateSeal
from plait_worker.task.differences import LEDGER_ID, DifferenceCheck
from plait_worker.task.host import WorkerHost
from plait_worker.task.membership import actual_terms, check_assignment, member_for
from plait_worker.task.outcomes import outcome_of
from plait_worker.task.reporter import LogHandler, PrintedLines, Reporter

# Libraries import these on first use, which would otherwise happen again in every task.
_LATE_IMPORTS = ("httpcore", "encodings.idna", "numpy.random")


def warm_up(algorithms: Mapping[str, Algorithm]) -> None:
    """Do slow preparation once, in the fork server. None of it may start a thread."""
    for module in _LATE_IMPORTS:
        with suppress(ImportError):
            import_module(module)
    for algorithm in algorithms.values():
        environment.describe(algorithm)
    if len(algorithms) > 1 and (registry := sys.modules.get("numba.core.registry")):
        registry.cpu_target.target_context.refresh()  # as a task's first compiled loop would


def run(channel: socket.socket, algorithms: Mapping[str, Algorithm]) -> None:
    with channel.makefile("rb") as stream:
        if not (first := stream.readline()).endswith(b"\n"):
            return  # The worker has gone.
    setup = TaskSetup.model_validate_json(first)
    is_open = setup.policy == OPEN
    reporter = Reporter(channel, setup.assignment.checkpoint_step or 0)
    logging.basicConfig(
        level=logging.INFO,
        format="%(message)s",
        handlers=[LogHandler(reporter, is_open)],
        force=True,
    )
    logging.getLogger("httpx").setLevel(logging.WARNING)
    if is_open:
        sys.stdout = PrintedLines(reporter)
    try:
        _compute(setup, algorithms, reporter)
        outcome = Outcome(ending="succeeded")
    except BaseException as error:
        outcome = outcome_of(_name_the_data(error, reporter.source), is_open)
        if outcome.traceback is not None:
            traceback.print_exc()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    reporter.finish(outcome)


def _compute(setup: TaskSetup, algorithms: Mapping[str, Algorithm], reporter: Reporter) -> None:
    work, policy = setup.assignment, setup.policy
    job, attempt, rank = work.task
    host = WorkerHost(setup, reporter)
    signal.signal(signal.SIGTERM, lambda *_: setattr(host, "stopping", True))

    if (algorithm := algorithms.get(work.algorithm)) is None:
        raise InputError(f"the algorithm {work.algorithm!r} is no longer installed")
    policy.check_algorithm(setup.site, algorithm.name, builtin=algorithm.builtin)
    check_assignment(setup)
    environment.limit_threads(work.threads, algorithm)
    environment.seed_torch(work.seed, rank)
    source = reporter.source = _source(setup, work.part) if work.part else None
    if source is not None:
        policy.check_files(setup.site, source.file_names())
    key = load_key(setup.key) if setup.key else None
    member = member_for(setup, algorithm, source, key)
    # Joining takes round trips and sends nothing of the data, so the part is read meanwhile.
    # No timeout: the coordinator tells a lost rank from a slow one, by lease and stall limit.
    joining = in_background(
        lambda: join(
            work.redis_url,
            job,
            rank=rank,
            size=work.size,
            timeout=None,
            attempt=attempt,
            member=member,
        )
    )
    versions = environment.describe(algorithm)
    start = Start(
        fingerprint=source and _fingerprint(source, policy),
        environment=versions,
        rows=_rows(source, policy) if source and work.count_rows else None,
        file_ids=_file_ids(source, job) if isinstance(source, FileSource) else [],
    )
    host.start(start)

    with joining.result() as group:
        reporter.group = group
        terms = actual_terms(group, setup)
        host.seal = CheckpointSeal(work, terms, key, start.fingerprint)
        host.own_seal = OwnStateSeal(work, key, start.fingerprint, setup.state)
        if source is not None:
            source.check_shares()
        result = run_task(
            algorithm,
            work.params,
            group=group,
            host=host,
            data=_table(setup, terms, group, source) if source else None,
            seed=work.seed,
            checkpoint_seconds=work.checkpoint_seconds,
            policy=policy,
            sums=work.sums,
        )
        stored = None if result is None else in_background(partial(host.write_result, result))
    if stored is not None:
        stored.result()


def _source(setup: TaskSetup, part: Part) -> Source:
    """A query that the policy does not allow is left out, so that no message lists its name."""
    queries = {}
    if part.source and setup.sources:
        queries = load_queries(setup.sources, f"the sources file of site {setup.site!r}")
    allowed = {n: q for n, q in queries.items() if setup.policy.allows_file(location_of(None, n))}
    return source_of_part(part, setup.data, allowed, setup.assignment.axis)


def _table(setup: TaskSetup, terms: JobTerms, group: Group, source: Source) -> FederatedTable:
    work = setup.assignment
    harmonising = work.part.harmonising if work.part else None
    table = FederatedTable(group, source, setup.policy, work.axis, harmonising)
    if any(member.about.get(LEDGER_ID) for member in group.members):
        review = Review(job=work.task.job, submitted_by=work.submitted_by, terms=terms)
        check = DifferenceCheck(group, table, source, review, SiteDatabase(setup.state, setup.site))
        table.gate.check_rows, table.gate.check_sites = check.check_rows, check.check_sites
        table.gate.may_count = check.may_count
    return table


def _fingerprint(source: Source, policy: Policy) -> str | None:
    """None for too few rows to meet the policy, since they could be guessed from their digest.

    The job then goes on to the refusal or error that it meets when it reads the part.
    """
    fingerprint = source.fingerprint()
    try:
        is_enough = policy.row_level or policy.allows_rows(source.open().rows)
    except DataError as error:
        if is_out_of_memory(error):
            raise  # Another try might succeed, and the job would then run with no fingerprint.
        return None
    return fingerprint if is_enough else None


def _rows(source: Source, policy: Policy) -> int | None:
    """The part's size, if the policy allows a part of that size."""
    with suppress(DataError):  # The algorithm meets the same error when it reads the part.
        if policy.allows_rows(rows := source.open().rows):
            return rows
    return None


def _file_ids(source: FileSource, job: str) -> list[str]:
    """Lets the coordinator see that two parts share a file, without learning the file's name."""
    try:
        stamps = [(job, file.name, file.path.stat().st_mtime_ns) for file in source.files]
    except OSError:
        return []
    return [hashlib.sha256(ascii(stamp).encode()).hexdigest()[:16] for stamp in stamps]


def _name_the_data(error: BaseException, source: Source | None) -> BaseException:
    """Columns are parsed long after a file is opened, so memory may run out in any reader."""
    if source is None or not isinstance(error, MemoryError):
        return error
    frames = traceback.walk_tb(error.__traceback__)
    is_reading = any("plait.readers." in frame.f_globals.get("__name__", "") for frame, _ in frames)
    return out_of_memory(source.where) if is_reading else error
