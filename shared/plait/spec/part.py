"""One task's piece of a dataset."""

from typing import Literal

from pydantic import Field

from plait.spec.read import ReadOptions
from plait.spec.strict import StrictModel

Axis = Literal["rows", "columns"]
Sums = Literal["auto", "secure", "plain"]


class Part(StrictModel):
    """Share number `share`, out of `shares`, of the rows at `path` in a site's data folder."""

    site: str
    path: str
    read: ReadOptions = ReadOptions()
    share: int = Field(default=0, ge=0)
    shares: int = Field(default=1, ge=1)
