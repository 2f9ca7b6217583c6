"""A worker's settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from plait.errors import InputError
from plait.spec.job import NAME_PATTERN, NAME_RULE
from plait.transport.urls import check_url


def cpu_count() -> int:
    """The CPUs that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class WorkerSettings:
    """After SIGTERM, tasks have `grace` seconds to finish their step and checkpoint.

    `key` is the file of the site's key, and `state` the folder for its ledger and decisions.
    Without `probe_route` the worker assumes that it can reach Redis directly.
    `sources` is the file that names its database queries.
    """

    url: str
    token: str = field(repr=False)
    site: str
    data: Path
    slots: int = field(default_factory=cpu_count)
    policy: str = "guarded"
    redis_url: str | None = field(default=None, repr=False)
    ca: str | Path | None = None
    grace: float = 25.0
    audit_log: Path | None = None
    key: Path | None = None
    state: Path | None = None
    route: Literal["auto", "direct", "tunnel"] = "auto"
    probe_route: bool = True
    sources: Path | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_PATTERN, self.site):
            raise InputError(f"{self.site!r} is no site name; a name has {NAME_RULE}")
        if not Path(self.data).is_dir():
            raise InputError(f"the data folder {self.data} does not exist or is not a folder")
        if self.sources and Path(self.sources).resolve().is_relative_to(Path(self.data).resolve()):
            raise InputError(
                f"move {self.sources} out of the data folder, where a job could read its passwords"
            )
        if self.slots < 1:
            raise InputError(f"a worker needs at least 1 slot, not {self.slots}")
        if self.redis_url:
            check_url(self.redis_url)
