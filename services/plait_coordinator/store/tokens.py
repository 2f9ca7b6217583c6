"""Tokens. Only a digest is stored; a token has 256 random bits, so a fast hash is enough."""

import hashlib
import secrets
import time

from plait.api.schemas import NewToken, Token, TokenRequest
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import tokens


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class TokenStore:
    """Held in memory and written through, since every request looks one up."""

    def __init__(self, database: Database) -> None:
        self._database = database
        rows = database.rows(tokens.select())
        self._by_digest = {row.digest: Token.model_validate(row._asdict()) for row in rows}

    def find(self, secret: str) -> Token | None:
        return self._by_digest.get(_digest(secret))

    def named(self) -> dict[str, Token]:
        return dict(sorted((token.name, token) for token in self._by_digest.values()))

    def sites(self) -> set[str]:
        return {token.site for token in self._by_digest.values() if token.site is not None}

    def is_admin(self, name: str) -> bool:
        return name == "admin" or any(
            (token.name, token.role) == (name, "admin") for token in self._by_digest.values()
        )

    def expired_between(self, start: float, end: float) -> list[Token]:
        timed = self._by_digest.values()
        return [t for t in timed if t.expires_at and start < t.expires_at.timestamp() <= end]

    def add(self, request: TokenRequest) -> NewToken:
        secret, now = f"plait_{secrets.token_urlsafe(32)}", time.time()
        row = request.model_dump() | {"created_at": now}
        days = row.pop("expires_in_days")
        row["expires_at"] = None if days is None else now + days * 86_400
        self._database.write(tokens.insert().values(digest=_digest(secret), **row))
        self._by_digest[_digest(secret)] = Token.model_validate(row)
        return NewToken.model_validate(row | {"token": secret})

    def revoke(self, name: str) -> None:
        self._database.write(tokens.delete().filter_by(name=name))
        self._by_digest = {d: token for d, token in self._by_digest.items() if token.name != name}
