"""What a coordinator is started with."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from plait.api import DEFAULT_PORT
from plait.errors import InputError
from plait.transport.urls import check_url


@dataclass(frozen=True)
class Settings:
    """`state` is the folder for artifacts and, without a `database_url`, for the database.

    `ca` is the authority of Redis's certificate. `task_users` says whether each task gets a Redis
    ACL user: `auto` if Redis allows it, `required` to start no job without, or `off`.
    `max_upload` is in MiB. `max_requests`, in a second, and `max_queued_jobs` apply to each token
    that has no limit of its own. With a `reducer_password`, Redis has an ACL user for reducers.
    """

    state: Path
    redis_url: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    lease: float = 10.0
    database_url: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_url: str | None = None
    public_redis_url: str | None = field(default=None, repr=False)
    ca: Path | None = None
    task_users: Literal["auto", "required", "off"] = "auto"
    max_upload: int = 8192
    keep_days: float | None = None
    max_requests: int = 1000
    max_queued_jobs: int = 5000
    reducer_password: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0.1 <= self.lease <= 3600:
            raise InputError(f"the lease must be from 0.1 to 3600 seconds, not {self.lease:g}")
        if not 0 <= self.port <= 65535:
            raise InputError(f"the port must be from 0 to 65535, not {self.port}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("TLS needs both a certificate and its key")
        if self.max_upload < 1:
            raise InputError(f"the upload limit must be at least 1 MiB, not {self.max_upload}")
        if self.keep_days is not None and not self.keep_days > 0:
            raise InputError(f"jobs must be kept for more than 0 days, not {self.keep_days:g}")
        if min(self.max_requests, self.max_queued_jobs) < 1:
            raise InputError("the limits on requests and on queued jobs must be at least 1")
        check_url(self.redis_url)
        if self.public_redis_url:
            check_url(self.public_redis_url, "the public Redis URL")


def admin_token(state: Path, given: str | None = None, *, create: bool = True) -> str:
    """The token that was given, or else the one that is kept in the state folder."""
    if given and given.strip():
        return given.strip()
    path = state / "admin-token"
    if not create and not path.exists():
        raise InputError(
            f"{state} holds no admin token: no coordinator has run there, "
            "or it was given its token in PLAIT_ADMIN_TOKEN"
        )
    return _stored_secret(path)


def redis_secret(state: Path) -> str:
    """The secret from which the passwords of tasks' Redis users are derived."""
    return _stored_secret(state / "redis-secret")


def _stored_secret(path: Path) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}-{os.getpid()}")
        draft.touch(mode=0o600)
        with draft.open("w") as file:
            print(f"plait_{secrets.token_urlsafe(32)}", file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    if secret := path.read_text().strip():
        return secret
    raise InputError(f"{path} is empty; remove it, and the coordinator makes a new one")
