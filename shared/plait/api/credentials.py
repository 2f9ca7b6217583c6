"""Tokens and sites: their documents, and the client's calls for them."""

from datetime import datetime
from typing import Literal, Self
from urllib.parse import quote

from pydantic import Field, ValidationError, model_validator

from plait.api.connection import Connection
from plait.api.paging import read_pages
from plait.api.schemas import Document, Page
from plait.errors import InputError
from plait.spec.job import Name
from plait.spec.strict import StrictModel, explain

Role = Literal["admin", "analyst", "reader", "site"]


class TokenRequest(StrictModel):
    """A token to be made. Jobs and the sites' audit logs give its `name` as the one who asked."""

    name: Name
    role: Role
    site: Name | None = Field(default=None, description="The site that a site's token acts for.")

    @model_validator(mode="after")
    def _check_site(self) -> Self:
        if (self.role == "site") != (self.site is not None):
            raise ValueError("'site' goes with the role 'site', which needs it")
        return self


class Token(Document):
    """What is known of a token, which is everything but the token."""

    name: str
    role: Role
    site: str | None
    created_at: datetime


class NewToken(Token):
    """A token as it is shown, once."""

    token: str = Field(repr=False)


class SiteRequest(StrictModel):
    """A site to be enrolled."""

    name: Name


class Site(Document):
    """A site that has a token or has had a worker. `workers` counts those that are online."""

    name: str
    tokens: list[str]
    workers: int


class Enrolment(Document):
    """A new site's token, shown once, and the coordinator's address for sites if one is set."""

    name: str
    token: str = Field(repr=False)
    url: str | None


class RedisStatus(Document):
    """Redis as the coordinator finds it. `url` is the one for sites, without any credential."""

    url: str
    shards: list[str]
    problem: str | None
    warnings: list[str]
    task_users: bool


class Status(Document):
    """The coordinator's version, and whose token the caller holds. Analysts are shown no Redis."""

    version: str
    protocol: int
    name: str
    role: Role
    site: str | None
    redis: RedisStatus | None


class CredentialCalls:
    """The part of `Client` that enrols sites and keeps tokens.

    A secret is shown only once, so a call that makes one is not repeated if its reply is lost.
    """

    _connection: Connection

    def status(self) -> Status:
        """Who this token is, and the coordinator's version."""
        return Status.model_validate_json(self._connection.call("GET", "/v1/status"))

    def sites(self) -> list[Site]:
        return list(read_pages(self._connection, "/v1/sites", Page[Site]))

    def add_site(self, name: str) -> Enrolment:
        """Enrol a site, and get the token for its workers."""
        return Enrolment.model_validate_json(self._make("/v1/sites", SiteRequest, name=name))

    def remove_site(self, name: str) -> None:
        """Revoke a site's tokens, drop its workers and forget it."""
        self._connection.call("DELETE", f"/v1/sites/{quote(name, safe='')}")

    def tokens(self) -> list[Token]:
        return list(read_pages(self._connection, "/v1/tokens", Page[Token]))

    def add_token(self, name: str, role: Role, site: str | None = None) -> NewToken:
        answer = self._make("/v1/tokens", TokenRequest, name=name, role=role, site=site)
        return NewToken.model_validate_json(answer)

    def revoke_token(self, name: str) -> None:
        self._connection.call("DELETE", f"/v1/tokens/{quote(name, safe='')}")

    def _make(self, route: str, request: type[StrictModel], **fields: str | None) -> bytes:
        try:
            body = request.model_validate(fields)
        except ValidationError as error:
            raise InputError(explain(error)) from None
        self.status()  # This call may be repeated, and so waits for a coordinator that is starting.
        return self._connection.call("POST", route, body, patience=0)
