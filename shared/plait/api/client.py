"""The Python client of a coordinator."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pydantic import ValidationError

from plait.api.connection import Connection
from plait.api.credentials import CredentialCalls
from plait.api.errors import UnreachableError, WaitTimeoutError
from plait.api.handle import JobHandle
from plait.api.paging import read_pages
from plait.api.schemas import AlgorithmInfo, Artifact, Dataset, Job, Page, State, Worker
from plait.errors import InputError
from plait.spec.job import DatasetSpec, JobSpec, parse_job
from plait.spec.strict import explain

DEFAULT_URL = "http://127.0.0.1:8470"


class Client(CredentialCalls):
    """Submits jobs and fetches what they made. It may be shared between threads.

    `url`, `token` and `ca` default to PLAIT_URL, PLAIT_TOKEN and PLAIT_CA. A call that gets no
    answer is repeated for `patience` seconds, and takes effect at most once.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ca: str | Path | None = None,
        patience: float = 30.0,
    ) -> None:
        self._connection = Connection(
            url or os.environ.get("PLAIT_URL") or DEFAULT_URL,
            token or os.environ.get("PLAIT_TOKEN"),
            ca or os.environ.get("PLAIT_CA") or None,
            patience=patience,
        )
        self.url = self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self, job: Mapping[str, Any] | JobSpec, *, idempotency_key: str | None = None
    ) -> JobHandle:
        """Queue a job. The same key with the same job gives the job that it made before."""
        answer = self._connection.call(
            "POST",
            "/v1/jobs",
            parse_job(dict(job) if isinstance(job, Mapping) else job),
            headers={"Idempotency-Key": idempotency_key or uuid.uuid4().hex},
        )
        return self.job(Job.model_validate_json(answer).id)

    def job(self, id: str) -> JobHandle:
        return JobHandle(self._connection, id)

    def jobs(self, state: State | None = None) -> Iterator[Job]:
        """Jobs, the newest first."""
        return read_pages(self._connection, "/v1/jobs", Page[Job], state=state)

    def workers(self) -> list[Worker]:
        return list(read_pages(self._connection, "/v1/workers", Page[Worker]))

    def wait_for_sites(self, sites: Iterable[str], timeout: float = 30.0) -> None:
        """Return once each of `sites` has a worker online."""
        wanted = sorted(set(sites))
        deadline = time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            workers = read_pages(
                self._connection,
                "/v1/workers",
                Page[Worker],
                patience=left,
                site=wanted,
                wait=min(left, 20.0),
            )
            absent = set(wanted) - {worker.site for worker in workers if worker.state == "online"}
            if not absent:
                return
            if time.monotonic() >= deadline:
                names = ", ".join(repr(site) for site in sorted(absent))
                raise WaitTimeoutError(f"no worker of {names} came online in {timeout:g} s")

    def algorithms(self) -> list[AlgorithmInfo]:
        return list(read_pages(self._connection, "/v1/algorithms", Page[AlgorithmInfo]))

    def put_dataset(self, name: str, dataset: Mapping[str, Any] | DatasetSpec) -> Dataset:
        """Register a dataset, or replace it. The sites then inspect it: see `dataset`."""
        try:
            spec = DatasetSpec.model_validate(dataset)
        except ValidationError as error:
            raise InputError(explain(error)) from None
        answer = self._connection.call("PUT", _route("datasets", name), spec)
        return Dataset.model_validate_json(answer)

    def dataset(self, name: str, wait: float = 0) -> Dataset:
        """The dataset after `wait` seconds, or as soon as its inspection has ended."""
        answer = self._connection.call("GET", _route("datasets", name), query={"wait": wait})
        return Dataset.model_validate_json(answer)

    def datasets(self) -> list[Dataset]:
        return list(read_pages(self._connection, "/v1/datasets", Page[Dataset]))

    def delete_dataset(self, name: str) -> None:
        """Forget a dataset's name. No file at any site is touched."""
        self._connection.call("DELETE", _route("datasets", name))

    def put_file(self, name: str, path: str | Path) -> Artifact:
        """Upload an operand, which params then name as `{"file": name}`."""
        with Path(path).open("rb") as file:
            answer = self._connection.upload(_route("files", name), file)
        return Artifact.model_validate_json(answer)

    def delete_file(self, name: str) -> None:
        """Remove an uploaded file. Jobs that were given it keep their own copy."""
        self._connection.call("DELETE", _route("files", name))

    def ready(self) -> bool:
        """Whether the coordinator answers, and reaches its database and Redis."""
        try:
            self._connection.call("GET", "/readyz", patience=0)
        except UnreachableError:
            return False
        return True


def _route(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(name, safe='')}"
