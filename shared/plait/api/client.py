"""The Python client of a coordinator."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from plait.api import DEFAULT_URL
from plait.api.connection import Connection
from plait.api.errors import WaitTimeoutError
from plait.api.handle import JobHandle, read_pages
from plait.api.schemas import (
    AlgorithmInfo,
    Artifact,
    Dataset,
    Enrolment,
    Job,
    NewToken,
    Page,
    Role,
    Site,
    SiteRequest,
    State,
    Status,
    Token,
    TokenRequest,
    Worker,
)
from plait.spec.job import DatasetSpec, JobSpec, parse_job
from plait.spec.strict import StrictModel, validate


class Client:
    """Submits jobs and fetches their results. It may be shared between threads.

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
        """Queue a job. Repeating a call with the same key returns the first call's job."""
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
            query: dict[str, Any] = {"site": wanted, "wait": min(left, 20.0), "patience": left}
            workers = read_pages(self._connection, "/v1/workers", Page[Worker], **query)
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
        answer = self._connection.call(
            "PUT", _route("datasets", name), validate(DatasetSpec, dataset)
        )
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
        """Upload a file, which a job's params can then name as `{"file": name}`."""
        with Path(path).open("rb") as file:
            answer = self._connection.upload(_route("files", name), file)
        return Artifact.model_validate_json(answer)

    def delete_file(self, name: str) -> None:
        """Remove an uploaded file. Jobs that were given it keep their own copy."""
        self._connection.call("DELETE", _route("files", name))

    def status(self) -> Status:
        """Whose token this is, and the coordinator's version."""
        return Status.model_validate_json(self._connection.call("GET", "/v1/status"))

    def sites(self) -> list[Site]:
        return list(read_pages(self._connection, "/v1/sites", Page[Site]))

    def add_site(self, name: str, *, expires_in_days: float | None = None) -> Enrolment:
        """Enrol a site, and get the token for its workers."""
        request = validate(SiteRequest, _given(name=name, expires_in_days=expires_in_days))
        answer = self._post_once("/v1/sites", request)
        return Enrolment.model_validate_json(answer)

    def remove_site(self, name: str) -> None:
        """Revoke a site's tokens, drop its workers and forget it."""
        self._connection.call("DELETE", _route("sites", name))

    def tokens(self) -> list[Token]:
        return list(read_pages(self._connection, "/v1/tokens", Page[Token]))

    def add_token(
        self,
        name: str,
        role: Role,
        site: str | None = None,
        *,
        expires_in_days: float | None = None,
        max_requests: int | None = None,
        max_queued_jobs: int | None = None,
    ) -> NewToken:
        """Make a token. By default it never expires, and has the coordinator's limits."""
        limits = _given(max_requests=max_requests, max_queued_jobs=max_queued_jobs)
        fields = _given(name=name, role=role, site=site, expires_in_days=expires_in_days)
        request = validate(TokenRequest, fields | limits)
        return NewToken.model_validate_json(self._post_once("/v1/tokens", request))

    def revoke_token(self, name: str) -> None:
        self._connection.call("DELETE", _route("tokens", name))

    def _post_once(self, route: str, request: StrictModel) -> bytes:
        """A secret is shown only once, so the call is not repeated if its reply is lost."""
        self.status()  # This call may be repeated, and so waits for a coordinator that is starting.
        return self._connection.call("POST", route, request, patience=0)


def _given(**fields: Any) -> dict[str, Any]:
    """An older coordinator would refuse a field that it does not know, even if it is null."""
    return {name: value for name, value in fields.items() if value is not None}


def _route(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(name, safe='')}"
