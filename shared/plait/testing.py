"""Run an algorithm on several ranks in a unit test.

The ranks are threads and the Redis is real. `fail_at` breaks the run off and resumes it from a
checkpoint, which shows whether everything that outlives a step is in the state.
"""

import atexit
import functools
import io
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from pydantic import BaseModel

from plait.collective import join
from plait.errors import InputError, PeerError, UsageError
from plait.federation import FederatedTable
from plait.policy import OPEN, Policy
from plait.readers import as_source
from plait.spec.harmonising import DatasetHarmonising, Harmonising, PartHarmonising, with_file_names
from plait.spec.part import Axis, Sums
from plait.spec.read import ReadOptions
from plait.spec.strict import validate
from plait.task import Algorithm, member_of, run_task
from plait.task.host import RoundCheckpoint, RoundFile
from plait.transport.server import LocalRedis

__all__ = ["Result", "run"]


class Result(dict[str, Any]):
    """The result document, with all else that the job left."""

    document: bytes
    artifacts: dict[str, bytes]
    records: dict[tuple[str, str], Mapping[str, Any]]
    metrics: dict[str, float]
    sums: str
    revealed: list[str]


class _PlannedFailure(BaseException):
    pass


@dataclass
class _Job:
    size: int
    inputs: Mapping[str, bytes]
    fail_at: int | None
    resume_at: int | None = None
    checkpoints: dict[tuple[int, int | str], bytes] = field(default_factory=dict)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    records: dict[tuple[str, str], Mapping[str, Any]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    sums: str = "plain"
    revealed: list[str] = field(default_factory=list)


@contextmanager
def _keep(store: dict[Any, bytes], name: Any) -> Iterator[IO[bytes]]:
    sink = io.BytesIO()
    yield sink
    store[name] = sink.getvalue()


@dataclass
class _MemoryHost:
    job: _Job
    rank: int

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.rank == 0:
            self.job.metrics.update(metrics)

    def report_sums(self, sums: str) -> None:
        if self.rank == 0:
            self.job.sums = sums

    def record(self, kind: str, name: str, document: Mapping[str, Any]) -> None:
        self.job.records[kind, name] = document

    def write_artifact(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return _keep(self.job.artifacts, name)

    @contextmanager
    def write_checkpoint(self, step: int) -> Iterator[IO[bytes]]:
        is_wanted = step == self.job.fail_at
        with _keep(self.job.checkpoints if is_wanted else {}, (step, self.rank)) as sink:
            yield sink
        if is_wanted:
            raise _PlannedFailure

    def read_checkpoint(self) -> AbstractContextManager[IO[bytes]] | None:
        if self.job.resume_at is None:
            return None
        return io.BytesIO(self.job.checkpoints[self.job.resume_at, self.rank])

    def write_round(self, step: int, files: RoundCheckpoint, *, is_last: bool) -> None:
        if self.rank == 0 and step == self.job.fail_at:
            for name, write in (("model", files.model), ("shared", files.shared)):
                with _keep(self.job.checkpoints, (step, name)) as sink:
                    write(sink)
        if step == self.job.fail_at:
            with self.write_checkpoint(step) as sink:
                files.own(sink)

    def read_round(self, file: RoundFile) -> AbstractContextManager[IO[bytes]] | None:
        if self.job.resume_at is None or file == "own":
            return self.read_checkpoint()
        return io.BytesIO(self.job.checkpoints[self.job.resume_at, file])

    def was_in_checkpoint(self) -> bool:
        return self.job.resume_at is not None

    def has_site_key(self) -> bool:
        return False

    def read_input(self, name: str, job: str | None) -> AbstractContextManager[IO[bytes]]:
        key = name if job is None else f"{job}/{name}"
        if key not in self.job.inputs:
            raise InputError(f"there is no input {key!r}")
        return io.BytesIO(self.job.inputs[key])

    def is_stopping(self) -> bool:
        return False


@functools.cache
def _private_redis() -> str:
    server = LocalRedis().__enter__()
    atexit.register(server.__exit__)
    return server.url


def run(
    algorithm: Algorithm,
    params: Mapping[str, Any] | BaseModel | None = None,
    parts: Sequence[Any] | None = None,
    *,
    tasks: int | None = None,
    sites: Sequence[str] | None = None,
    seed: int = 0,
    read: Mapping[str, Any] | None = None,
    harmonise: Sequence[Mapping[str, Any]] | None = None,
    derive: Mapping[str, str] | None = None,
    cohort: Sequence[Mapping[str, str]] | None = None,
    axis: Axis = "rows",
    policy: Policy | Sequence[Policy] = OPEN,
    sums: Sums = "auto",
    inputs: Mapping[str, bytes] | None = None,
    fail_at: int | None = None,
    redis_url: str | None = None,
) -> Result:
    """Run a job with one rank for each of `parts`, or with `tasks` ranks and no data.

    A part is a path, a data frame, a dict of columns or an array. `inputs` holds uploaded files by
    name, and other jobs' artifacts as "JOB/NAME". With `fail_at`, every rank dies after that many
    steps and the job resumes. `policy` is that of all sites, or a list with one for each part.
    `harmonise` has each part's `rename`, `recode` and `derive`; `derive` and `cohort` are the
    dataset's. The first cause of a failure is raised as it is.
    """
    if (parts is None) == (tasks is None) or not (size := tasks or len(parts or ())):
        raise UsageError("give either some `parts` or a number of `tasks`")
    names = list(sites or (f"site{rank}" for rank in range(size)))
    if len(names) != size:
        raise UsageError(f"{size} parts need {size} sites, not {len(names)}")
    if isinstance(params, BaseModel):
        params = params.model_dump(by_alias=True, exclude_unset=True)
    dataset = validate(DatasetHarmonising, {"derive": derive, "cohort": cohort})
    common = validate(ReadOptions, read or {})
    own_steps = [validate(PartHarmonising, each) for each in harmonise or [{}] * size]
    if len(own_steps) != size:
        raise UsageError(f"`harmonise` needs an entry for each of the {size} parts")
    url, job = redis_url or _private_redis(), _Job(size, inputs or {}, fail_at)

    def run_rank(name: str, rank: int) -> tuple[bytes | None, int]:
        site, own = names[rank], policy if isinstance(policy, Policy) else policy[rank]
        options = with_file_names(common, own_steps[rank].rename)
        steps = Harmonising.of(own_steps[rank], dataset, common)
        source = None if parts is None else as_source(parts[rank], options, site)
        member = member_of(site, own, source, sums, {"algorithm": algorithm.name})
        with join(url, name, rank=rank, size=size, member=member) as group:
            data = None if source is None else FederatedTable(group, source, own, axis, steps)
            if rank == 0:
                job.revealed = group.revealed
            document = run_task(
                algorithm,
                params or {},
                group=group,
                host=_MemoryHost(job, rank),
                data=data,
                seed=seed,
                checkpoint_seconds=float("inf") if job.fail_at is None else 0,
                policy=own,
                sums=sums,
            )
            return document, group.bytes_sent

    def attempt() -> list[tuple[bytes | None, int]]:
        name = f"test-{uuid.uuid4().hex}"
        with ThreadPoolExecutor(size) as pool:
            ranks = [pool.submit(run_rank, name, rank) for rank in range(size)]
        if errors := [error for rank in ranks if (error := rank.exception())]:
            raise min(errors, key=lambda error: isinstance(error, PeerError))
        return [rank.result() for rank in ranks]

    if fail_at is not None:
        try:
            attempt()
        except _PlannedFailure:
            job.fail_at, job.resume_at = None, fail_at
        else:
            raise UsageError(f"fail_at is {fail_at}, but the algorithm took no step after that")
    outcomes = attempt()
    result = Result(json.loads(document := outcomes[0][0] or b""))
    result.document, result.artifacts, result.records = document, job.artifacts, job.records
    result.metrics = job.metrics | {"bytes_sent": sum(sent for _, sent in outcomes)}
    result.sums, result.revealed = job.sums, job.revealed
    return result
