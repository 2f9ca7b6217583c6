"""Validation of what users write, and the error messages that it gives."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from plait.errors import InputError

ModelT = TypeVar("ModelT", bound=BaseModel)

_MAX_SUGGESTED_LENGTH = 256


def shorten(text: str, limit: int = 300) -> str:
    """`text`, with its middle cut out if it is longer than `limit`."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def json_levels(document: Any) -> Iterator[list[Any]]:
    """The values of a JSON document by depth: the document, its children, theirs, and so on."""
    level = [document]
    while level:
        yield level
        parents, level = level, []
        for parent in parents:
            if isinstance(parent, (dict, list)):
                level += parent.values() if isinstance(parent, dict) else parent


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for an unknown name: the closest known name, or else a list of the known ones."""
    by_lower = {candidate.lower(): candidate for candidate in sorted(known)}
    name = name[:_MAX_SUGGESTED_LENGTH]  # Comparing takes quadratic time.
    # difflib rates two swapped letters no better than a wrong one.
    shuffled = [candidate for candidate in by_lower if sorted(candidate) == sorted(name.lower())]
    if nearest := get_close_matches(name.lower(), shuffled, 1) or get_close_matches(
        name.lower(), by_lower, 1
    ):
        return f"did you mean {by_lower[nearest[0]]!r}?"
    return f"known: {listed(list(by_lower.values())) or 'none'}"


def validate(model: type[ModelT], given: object) -> ModelT:
    """`given` as a `model`, or an `InputError` that says what is wrong and where."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """The errors of a validation, each with its location, on one line."""
    faults = []
    for fault in error.errors():
        place = ".".join(str(step) for step in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(shorten(f"{place}: {message}" if place else message, 1000))
    return "; ".join(faults)


class FailFastModel(BaseModel):
    """Validation of a list or dict stops at its first bad item.

    By default pydantic keeps an error for every item, which takes far more memory than the input.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        for level in json_levels(schema):
            for node in level:
                if isinstance(node, dict) and node.get("type") in ("list", "tuple", "dict"):
                    node["fail_fast"] = True
        return schema


class StrictModel(FailFastModel):
    """Refuses an unknown field, and names the nearest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for name in given:
                if name not in known:
                    raise ValueError(
                        f"unknown field {shorten(repr(name))}; {suggest(str(name), known)}"
                    )
        return given
