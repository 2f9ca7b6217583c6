"""What a coordinator is started with."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from plait.errors import InputError


@dataclass(frozen=True)
class Settings:
    """`state` is the folder for artifacts and, without a `database_url`, for the database."""

    state: Path
    redis_url: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 8470
    lease: float = 10.0
    database_url: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_url: str | None = None
    public_redis_url: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0.1 <= self.lease <= 3600:
            raise InputError(f"the lease must be from 0.1 to 3600 seconds, not {self.lease:g}")
        if not 0 <= self.port <= 65535:
            raise InputError(f"the port must be from 0 to 65535, not {self.port}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("TLS needs both a certificate and its key")
        if "://" not in self.redis_url:
            raise InputError("the Redis URL must have a scheme, as in redis://127.0.0.1:6379")


def admin_token(state: Path, given: str | None = None, *, create: bool = True) -> str:
    """The token that was given, or else the one that is kept in the state folder."""
    if given and given.strip():
        return given.strip()
    path = state / "admin-token"
    if not path.exists():
        if not create:
            raise InputError(
                f"{state} holds no admin token: no coordinator has run there, "
                "or it was given its token in PLAIT_ADMIN_TOKEN"
            )
        state.mkdir(parents=True, exist_ok=True)
        draft = state / f".admin-token-{os.getpid()}"
        draft.touch(mode=0o600)
        draft.write_text(f"plait_{secrets.token_urlsafe(32)}\n")
        draft.replace(path)
    if token := path.read_text().strip():
        return token
    raise InputError(f"{path} is empty; remove it, and the coordinator makes a new token")
