"""A site's `--sources` file: the database queries that jobs may name."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, TypeAdapter, ValidationError, field_validator

from plait.errors import InputError
from plait.spec.job import Name
from plait.spec.strict import StrictModel, explain


class Query(StrictModel):
    """One entry of a sources file. `order_by` names columns that together identify a row."""

    url: str = Field(repr=False)
    query: str = Field(min_length=1, repr=False)
    order_by: list[str] | None = Field(default=None, min_length=1)

    @field_validator("order_by", mode="before")
    @classmethod
    def _list_single_name(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        scheme, mark, rest = url.partition("://")
        if not mark or not scheme.replace("+", "").replace("_", "").isalnum():
            raise ValueError("its form is postgresql://USER:PASSWORD@HOST:PORT/NAME")
        if rest.partition("?")[0].count("@") > 1:
            raise ValueError("write an @ in the password as %40")
        return f"postgresql+psycopg://{rest}" if scheme in ("postgres", "postgresql") else url


def load_queries(path: Path, what: str | None = None) -> dict[str, Query]:
    """The queries of a sources file, by name. An error calls it `what`, and quotes none of it."""
    what = what or f"sources file {path}"
    try:
        entries = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{what}{f', line {mark.line + 1}' if mark else ''}: not valid YAML"
        ) from None
    try:
        return TypeAdapter(dict[Name, Query]).validate_python(entries)
    except ValidationError as error:
        # The name of an unknown key may be a piece of a query that lacks its quotes.
        faults = [
            fault
            for fault in error.errors()
            if fault["loc"][1:] in [("url",), ("query",), ("order_by",)]
        ]
        reason = f"; {explain(error)}" if len(faults) == error.error_count() else ""
        form = "each entry must be NAME: {url: ..., query: ...}, and may have `order_by`"
        raise InputError(f"{what}: {form}{reason}") from None
