"""A job as its user writes it."""

import json
import posixpath
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from plait.spec.harmonising import DatasetHarmonising, PartHarmonising
from plait.spec.part import Axis, Sums, location_of
from plait.spec.read import ReadOptions
from plait.spec.strict import StrictModel, json_levels, validate

MAX_TASKS = 1024

# A name that is safe in a URL and as a file name. Sites, datasets, files and artifacts have one.
NAME_PATTERN = r"^\w[\w.+=-]{0,127}$"
NAME_RULE = "up to 128 letters, digits and . _ + = -, starting with a letter, a digit or _"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]


class PartSpec(PartHarmonising):
    """A site's file, folder, glob or database source, to be cut into `shares` parts."""

    site: Name
    path: Annotated[str, Field(min_length=1, max_length=4096)] | SkipJsonSchema[None] = None
    source: Name | None = Field(
        default=None, description="In place of `path`, a name from the site's `--sources` file."
    )
    read: ReadOptions = ReadOptions()
    shares: int | Literal["auto"] = 1

    @property
    def location(self) -> str:
        """The path, or `source:NAME`."""
        return location_of(self.path, self.source)

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if (self.path is None) == (self.source is None):
            raise ValueError("give either 'path', or 'source' for a database that the site names")
        return self

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str | None) -> str | None:
        if path is None:
            return None
        # The worker checks again, since only it can follow links. This gives an earlier error.
        if not path.isprintable():
            raise ValueError(f"{path!r} holds a character that cannot be printed")
        if posixpath.isabs(path) or posixpath.normpath(path).split("/")[0] == "..":
            raise ValueError(
                f"{path!r} is outside the data folder; give a path relative to that folder"
            )
        return path

    @field_validator("shares", mode="before")
    @classmethod
    def _check_shares(cls, shares: Any) -> Any:
        if shares != "auto" and (type(shares) is not int or not 1 <= shares <= MAX_TASKS):
            raise ValueError(f"give a whole number from 1 to {MAX_TASKS}, or 'auto'")
        return shares


class DatasetSpec(DatasetHarmonising):
    """Where the parts of one table are, and how they are read."""

    axis: Axis = "rows"
    read: ReadOptions = ReadOptions()
    parts: list[PartSpec] = Field(min_length=1, max_length=MAX_TASKS)

    @property
    def sites(self) -> list[str]:
        """Each site once, in the order of the parts."""
        return list(dict.fromkeys(part.site for part in self.parts))


class JobSpec(StrictModel):
    """An algorithm, its params and the data that it runs on."""

    algorithm: Name
    dataset: DatasetSpec | str | None = Field(
        default=None, description="The parts, or the name of a registered dataset."
    )
    tasks: int | None = Field(
        default=None, ge=1, le=MAX_TASKS, description="For a job that reads no data."
    )
    params: dict[str, Any] = Field(default_factory=dict)
    seed: int = Field(default=0, ge=0, lt=2**63)
    sums: Sums = Field(
        default="auto",
        description="`auto` hides each site's own sums where it can. `secure` fails if it cannot.",
    )
    name: str | None = Field(default=None, max_length=200)
    private: bool = Field(
        default=False, description="Show the job only to the token that submits it, and to admins."
    )
    threads: int = Field(default=1, ge=1, le=1024, description="Compute threads in each task.")
    checkpoint_seconds: float = Field(
        default=30.0, ge=0, description="Time between checkpoints; 0 takes one at every step."
    )
    stall_seconds: float = Field(
        default=1800.0, gt=0, description="How long the job may make no progress before it fails."
    )
    max_failures: int = Field(default=3, ge=0, description="How many crashes the job survives.")

    @field_validator("dataset", mode="before")
    @classmethod
    def _parse_dataset(cls, given: Any) -> Any:
        # Otherwise pydantic would report one mistake once for each member of the union.
        if given is None or isinstance(given, str):
            return given
        return DatasetSpec.model_validate(given)

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if (self.dataset is None) == (self.tasks is None):
            raise ValueError("give either 'dataset', or 'tasks' for a job that reads no data")
        try:
            json.dumps(self.model_dump(), allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"a job may hold only finite JSON values: {error}") from None
        return self


def parse_job(document: object) -> JobSpec:
    """The job in a YAML or JSON document, or an `InputError` that says what is wrong and where."""
    return validate(JobSpec, document)


def files_named(params: dict[str, Any]) -> Iterator[str]:
    """The uploaded files that params name: the NAME of each `{file: NAME}`, at any depth."""
    for level in json_levels(list(params.values())):
        for value in level:
            if isinstance(value, dict) and len(value) == 1 and isinstance(value.get("file"), str):
                yield value["file"]
