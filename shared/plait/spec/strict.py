"""The base of every value that a user writes: immutable, and strict about names."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else a few of them."""
    by_lower = {candidate.lower(): candidate for candidate in sorted(known)}
    # difflib rates two swapped letters no better than a wrong one.
    shuffled = [candidate for candidate in by_lower if sorted(candidate) == sorted(name.lower())]
    if nearest := get_close_matches(name.lower(), shuffled, 1) or get_close_matches(
        name.lower(), by_lower, 1
    ):
        return f"did you mean {by_lower[nearest[0]]!r}?"
    return f"known: {listed(list(by_lower.values())) or 'none'}"


def explain(error: ValidationError) -> str:
    """Each of a validation's faults with its place, on one line."""
    faults = []
    for fault in error.errors():
        place = ".".join(str(step) for step in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {message}" if place else message)
    return "; ".join(faults)


class StrictModel(BaseModel):
    """Refuses an unknown field, and names the nearest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for name in given:
                if name not in known:
                    raise ValueError(f"unknown field {name!r}; {suggest(str(name), known)}")
        return given
