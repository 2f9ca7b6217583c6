"""One job as the Python client sees it: its state, its outputs and its model."""

import io
import json
import logging
import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from plait.api.connection import Connection
from plait.api.errors import JobError, WaitTimeoutError
from plait.api.notebook import figure_names, job_html
from plait.api.schemas import (
    MAX_ROWS,
    Artifact,
    Event,
    Item,
    Job,
    LogLine,
    Neighbor,
    Page,
    PredictRequest,
    ResumeRequest,
    Vector,
)
from plait.errors import InputError
from plait.spec.strict import validate

if TYPE_CHECKING:
    import polars as pl

log = logging.getLogger(__name__)

_LONG_POLL = 20.0
_REFRESH = 0.15
# A job outlives a restart of the coordinator, so whoever waits for the job should too.
_RESTART_SECONDS = 120.0


class JobHandle:
    """Watches or cancels the job `id`, and fetches its outputs."""

    def __init__(self, connection: Connection, id: str) -> None:
        self.id = id
        self._connection = connection
        self._route = f"/v1/jobs/{quote(id, safe='')}"
        self._patience = max(connection.patience, _RESTART_SECONDS)

    def __repr__(self) -> str:
        return f"JobHandle({self.id!r})"

    def _repr_html_(self) -> str:
        """For a notebook: the job's state and, once it has succeeded, its figures and table."""
        if (job := self.status()).state != "succeeded":
            return job_html(job, None, {})
        figures = {name: self._read(name) for name in figure_names(self.artifacts())}
        return job_html(job, json.loads(self._result_of(job)), figures)

    def _repr_svg_(self) -> str | None:
        """For a notebook that shows no HTML: the first figure."""
        names = figure_names(self.artifacts())
        return self._read(names[0]).decode(errors="replace") if names else None

    def _read(self, name: str) -> bytes:
        route, sink = f"{self._route}/artifacts/{quote(name, safe='')}", io.BytesIO()
        self._connection.download(route, sink)
        return sink.getvalue()

    def status(self, wait: float = 0) -> Job:
        """The job's state. Waits up to `wait` seconds for it to end."""
        return self._poll(wait, None)

    def follow(self) -> Iterator[Job]:
        """Yield the job now, and again after each change, until it ends."""
        job = self.status()
        yield job
        while not job.ended:
            before, job = job, self._poll(_REFRESH, self._patience)
            if job != before:
                yield job

    def wait(self, timeout: float | None = None) -> Job:
        """Wait until the job has succeeded, failed or been cancelled."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left = max(0.0, deadline - time.monotonic())
            job = self._poll(min(left, _LONG_POLL), min(left, self._patience))
            if job.ended:
                return job
            if time.monotonic() >= deadline:
                reasons = "".join(f"; {awaited.reason}" for awaited in job.waiting_for)
                raise WaitTimeoutError(
                    f"job {self.id} is still {job.state} after {timeout:g} s{reasons}"
                )

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the result document, and log the job's warnings.

        Raises `JobError` if the job fails or is cancelled.
        """
        job = self.wait(timeout)
        for warning in job.warnings:
            log.warning("job %s: %r", self.id, warning)
        return dict(json.loads(self._result_of(job)))

    def result_bytes(self, timeout: float | None = None) -> bytes:
        """As `result`, but the exact bytes, whose SHA-256 is in the manifest."""
        return self._result_of(self.wait(timeout))

    def table(self, name: str | None = None, timeout: float | None = None) -> "pl.DataFrame":
        """As `result`, but the main table, or the one in the field `name`, as a Polars frame."""
        from plait.api.tables import result_table  # Polars is slow to import.

        result = self.result(timeout)
        return result_table(self.status().algorithm, result, name)

    def _result_of(self, job: Job) -> bytes:
        if job.state != "succeeded":
            raise JobError(job)
        return self._connection.call("GET", f"{self._route}/result", patience=self._patience)

    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(self._connection.call("GET", f"{self._route}/manifest")))

    def matrices(self) -> list[dict[str, Any]]:
        """The shape and partition keys of each of the job's parameter matrices."""
        return list(read_pages(self._connection, f"{self._route}/matrices", Page[dict[str, Any]]))

    def events(self) -> Iterator[Event]:
        return read_pages(self._connection, f"{self._route}/events", Page[Event])

    def logs(self, follow: bool = False) -> Iterator[LogLine]:
        """The log so far. With `follow`, also new lines until the job ends."""
        cursor, patience, last_round = None, None, not follow
        while True:
            route = f"{self._route}/logs"
            for line in read_pages(
                self._connection, route, Page[LogLine], patience=patience, cursor=cursor
            ):
                cursor = line.id
                yield line
            if last_round:
                return
            patience = self._patience
            last_round = self._poll(_REFRESH, patience).ended

    def artifacts(self) -> list[Artifact]:
        return list(read_pages(self._connection, f"{self._route}/artifacts", Page[Artifact]))

    def download(self, name: str, path: str | Path) -> Path:
        """Save an artifact as `path`, or in it if it is a folder. No partial file is left."""
        target = Path(path) / Path(name).name if Path(path).is_dir() else Path(path)
        return self._save(f"artifacts/{quote(name, safe='')}", target)

    def checkpoint(self, folder: str | Path) -> list[Path]:
        """Save the model of the last checkpoint, with the job's other artifacts so far.

        The job must train a model in rounds, as `finetune` does. It may be running.
        """
        if (name := self.status().checkpoint_model) is None:
            raise InputError(
                f"job {self.id} has no checkpoint of a model that is trained in rounds"
            )
        Path(folder).mkdir(parents=True, exist_ok=True)
        others = [self.download(a.name, folder) for a in self.artifacts() if a.name != name]
        return [*others, self._save("checkpoint", Path(folder) / Path(name).name)]

    def _save(self, route: str, target: Path) -> Path:
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                self._connection.download(f"{self._route}/{route}", file)
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def predict(self, rows: Any, *, unknown: str = "error") -> dict[str, Any]:
        """Apply the job's model at the coordinator to a list of rows, an array or a frame."""
        listed, joined = _as_list(rows), dict[str, Any]()
        for begin in range(0, max(len(listed), 1), MAX_ROWS):
            batch = [_plain(row) for row in listed[begin : begin + MAX_ROWS]]
            request = validate(PredictRequest, {"rows": batch, "unknown": unknown})
            answer = json.loads(self._connection.call("POST", f"{self._route}/predict", request))
            for name, values in answer.items():
                joined[name] = values if name == "classes" else joined.get(name, []) + values
        return joined

    def vector(self, node: str) -> list[float]:
        """A node's vector, from a finished embedding."""
        answer = self._connection.call("GET", f"{self._route}/vector", query={"node": node})
        return Vector.model_validate_json(answer).vector

    def neighbors(self, node: str, k: int = 10) -> list[Neighbor]:
        """The `k` nodes whose vectors have the highest cosine with a node's, best first."""
        query = {"node": node, "k": k}
        answer = self._connection.call("GET", f"{self._route}/neighbors", query=query)
        return Page[Neighbor].model_validate_json(answer).items

    def cancel(self) -> Job:
        """End the job. One that has ended already stays as it is."""
        return Job.model_validate_json(self._connection.call("POST", f"{self._route}/cancel"))

    def resume(
        self,
        params: Mapping[str, Any] | None = None,
        *,
        add: Sequence[Mapping[str, Any]] = (),
        drop: Sequence[str] = (),
    ) -> "JobHandle":
        """A new job that goes on from this failed or cancelled job's last checkpoint.

        A job that trains a model in rounds may have succeeded. It takes new values for `params`,
        the parts of sites to `add`, and the names of sites to `drop`.

            longer = job.resume({"rounds": 50}, drop=["leeds"])
        """
        given = {"params": params, "add": add, "drop": drop}
        given = {name: value for name, value in given.items() if value}
        changes = validate(ResumeRequest, given) if given else None
        key = {"Idempotency-Key": uuid.uuid4().hex}
        answer = self._connection.call("POST", f"{self._route}/resume", changes, headers=key)
        return JobHandle(self._connection, Job.model_validate_json(answer).id)

    def delete(self) -> None:
        """Remove an ended job with its result, artifacts, checkpoint and logs."""
        self._connection.call("DELETE", self._route)

    def _poll(self, wait: float, patience: float | None) -> Job:
        answer = self._connection.call("GET", self._route, query={"wait": wait}, patience=patience)
        return Job.model_validate_json(answer)


def read_pages(
    connection: Connection,
    route: str,
    page: type[Page[Item]],
    *,
    patience: float | None = None,
    **query: Any,
) -> Iterator[Item]:
    """Every item at `route`, fetched a page at a time."""
    while True:
        answer = connection.call("GET", route, query=query, patience=patience)
        batch = page.model_validate_json(answer)
        yield from batch.items
        if batch.next is None:
            return
        query["cursor"] = batch.next


def _as_list(rows: Any) -> list[Any]:
    if hasattr(rows, "to_dicts"):  # Polars
        return list(rows.to_dicts())
    if hasattr(rows, "iloc"):  # pandas
        return list(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if isinstance(rows, str | dict) or not hasattr(rows, "__iter__"):
        raise InputError("give a list of rows, an array or a frame; plait.predict reads files")
    return list(rows)


def _plain(value: Any) -> Any:
    """`value` in plain Python types, with None for NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _plain(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(cell) for cell in value]
    return None if value != value else value
