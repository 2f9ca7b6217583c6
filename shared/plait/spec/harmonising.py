"""How a dataset's parts are made alike, and which of their rows form its cohort."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from plait.spec.read import ReadOptions
from plait.spec.strict import StrictModel

_T = TypeVar("_T")
_MAX_STEPS = 1000


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case or padding."""
    return " ".join(name.split()).casefold()


def _number_as_text(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("put it in quotes, since YAML may read a bare yes or no as true or false")
    return str(given) if isinstance(given, int | float) else given


def _constant_as_text(given: Any) -> Any:
    return str(given).lower() if isinstance(given, int | float) else given


def _check_code(code: str) -> str:
    if code.strip() in ("", "null"):
        raise ValueError("a missing value has no code; fill it with coalesce() under `derive`")
    return code


def _check_distinct(by_column: dict[str, _T]) -> dict[str, _T]:
    seen: set[str] = set()
    for name in by_column:
        if name_key(name) in seen:
            raise ValueError(f"{name!r} is given twice, as letter case does not count")
        seen.add(name_key(name))
    return by_column


ColumnName = Annotated[
    str, StringConstraints(pattern=r"\S", max_length=1000), BeforeValidator(_number_as_text)
]
_Source = Annotated[str, BeforeValidator(_constant_as_text)]
_Code = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_check_code)]

Rename = dict[ColumnName, ColumnName]
Codes = dict[_Code, bool | int | float | str | None]
Recode = Annotated[dict[ColumnName, Codes], AfterValidator(_check_distinct)]
Derive = Annotated[
    dict[ColumnName, _Source], Field(max_length=_MAX_STEPS), AfterValidator(_check_distinct)
]
Steps = tuple[tuple[str, str], ...]
"""Derivations as (name, expression). Unlike a mapping's, their order shows in a digest."""


class CohortStep(StrictModel):
    """A condition that the rows of a cohort meet, and its name in the result's `flow`."""

    name: str = Field(min_length=1, max_length=200)
    where: str


Cohort = Annotated[list[CohortStep], Field(max_length=100)]


class PartHarmonising(StrictModel):
    """What one part does to its columns, in this order."""

    rename: Rename | None = Field(default=None, description="From the file's names to new ones.")
    recode: Recode | None = Field(default=None, description="For a column, old values to new.")
    derive: Derive | None = Field(default=None, description="New columns, from expressions.")


class DatasetHarmonising(StrictModel):
    """What all parts do after their own harmonising, in this order."""

    derive: Derive | None = Field(default=None, description="New columns, from expressions.")
    cohort: Cohort | None = Field(default=None, description="Conditions before a job's `where`.")


class Harmonising(StrictModel):
    """All that one task does to the rows that it has read, in this order.

    `date_format` is the dataset's, for a model to keep with its derivations.
    """

    rename: Rename = Field(default_factory=dict)
    recode: Recode = Field(default_factory=dict)
    derive: Steps = ()
    dataset_derive: Steps = ()
    cohort: tuple[CohortStep, ...] = ()
    date_format: str | dict[str, str] | None = None

    @classmethod
    def of(
        cls, part: PartHarmonising, dataset: DatasetHarmonising, read: ReadOptions
    ) -> "Harmonising | None":
        """None if there is nothing to do. `read` is the dataset's."""
        whole = cls(
            rename=part.rename or {},
            recode=part.recode or {},
            derive=tuple((part.derive or {}).items()),
            dataset_derive=tuple((dataset.derive or {}).items()),
            cohort=tuple(dataset.cohort or ()),
            date_format=read.date_format if dataset.derive else None,
        )
        return None if whole == cls() else whole

    @property
    def shared(self) -> dict[str, Any]:
        """What all of a job's tasks must have been told alike."""
        return self.model_dump(
            mode="json", include={"dataset_derive", "cohort", "date_format"}, exclude_defaults=True
        )


def with_file_names(read: ReadOptions, rename: Mapping[str, str] | None) -> ReadOptions:
    """The options, with each renamed column under the name that it has in the file."""
    old = {name_key(new): name for name, new in (rename or {}).items()}
    update = {
        option: {old.get(name_key(name), name): value for name, value in by_column.items()}
        for option in ("missing", "types", "date_format")
        if isinstance(by_column := getattr(read, option), dict)
    }
    return read.model_copy(update=update)
