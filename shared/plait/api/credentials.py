"""Tokens and sites, and what a coordinator says of itself and its caller."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from plait.api.schemas import Document
from plait.spec.job import Name
from plait.spec.strict import StrictModel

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
