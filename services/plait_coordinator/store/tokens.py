"""Tokens. Only a digest is stored; a token has 256 random bits, so a fast hash is enough."""

import hashlib
import secrets
import time

from plait.api.schemas import NewToken, Role, Token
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

    def add(self, name: str, role: Role, site: str | None) -> NewToken:
        secret = f"plait_{secrets.token_urlsafe(32)}"
        row = {"name": name, "role": role, "site": site, "created_at": time.time()}
        self._database.write(tokens.insert().values(digest=_digest(secret), **row))
        self._by_digest[_digest(secret)] = Token.model_validate(row)
        return NewToken.model_validate(row | {"token": secret})

    def revoke(self, name: str) -> None:
        self._database.write(tokens.delete().filter_by(name=name))
        self._by_digest = {d: token for d, token in self._by_digest.items() if token.name != name}
