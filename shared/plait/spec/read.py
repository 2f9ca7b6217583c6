"""How a file is to be read. Whatever is left out is detected."""

from typing import Literal

from pydantic import ConfigDict, Field

from plait.spec.strict import StrictModel

Format = Literal["csv", "parquet", "npy", "libsvm", "edges"]


class ReadOptions(StrictModel):
    """The `read` section of a dataset or a part."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    format: Format | None = None
    header: bool | None = None
    names: list[str] | None = None
    missing: list[str] | dict[str, list[str]] | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    skip_rows: int | None = Field(default=None, ge=0)
    types: dict[str, str] | None = None

    def over(self, base: "ReadOptions") -> "ReadOptions":
        """These options, with those of `base` where these say nothing."""
        return base.model_copy(update=self.model_dump(exclude_none=True))
