"""One task's piece of a dataset."""

from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from plait.spec.harmonising import Harmonising
from plait.spec.read import ReadOptions
from plait.spec.strict import StrictModel

Axis = Literal["rows", "columns"]
Sums = Literal["auto", "secure", "plain"]


class Part(StrictModel):
    """Share number `share`, out of `shares`, of the rows at a site's `path` or `source`."""

    site: str
    path: str | SkipJsonSchema[None] = None
    source: str | None = None
    read: ReadOptions = ReadOptions()
    harmonising: Harmonising | None = None
    share: int = Field(default=0, ge=0)
    shares: int = Field(default=1, ge=1)

    @property
    def location(self) -> str:
        """The path, or `source:NAME`, as messages, policies and the audit log give it."""
        return location_of(self.path, self.source)


def location_of(path: str | None, source: str | None) -> str:
    """One name for a part's data, whether it is in files or in a database."""
    return path or "" if source is None else f"source:{source}"
