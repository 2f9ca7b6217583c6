"""Checks a job's params against the JSON Schemas that workers registered for its algorithm.

A site wrote each schema, so a check may take any time or raise any error. It is then abandoned,
which is safe because every task checks its params again.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, validators
from jsonschema.exceptions import ValidationError, best_match
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from plait.errors import InputError
from plait.spec.strict import json_levels, shorten, suggest

_MAX_FAULTS = 10
_MAX_CPU_SECONDS = 2.0

Errors = Iterator[ValidationError]


def check_params(algorithm: str, schemas: list[dict[str, Any]], params: dict[str, Any]) -> None:
    """Raise an `InputError` if every schema rejects `params`. Call it off the event loop."""
    deadline = time.thread_time() + _MAX_CPU_SECONDS
    keywords = {name: partial(_run_until, deadline, check) for name, check in _KEYWORDS.items()}
    validator = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    for schema in schemas:
        faults: list[str] = []
        with suppress(Exception):
            faults += _unknown_names(algorithm, schema, params)
            if not faults and _can_be_interrupted(schema):
                # With its own registry, the validator never fetches a `$ref` from the network.
                errors = validator(schema, registry=Registry()).iter_errors(params)
                faults.extend(map(_explain, islice(errors, _MAX_FAULTS)))
        if not faults or (time.thread_time() > deadline and schema is not schemas[-1]):
            return
    raise InputError("; ".join(faults))


def _unknown_names(algorithm: str, schema: dict[str, Any], params: dict[str, Any]) -> list[str]:
    # A model that says nothing of other fields would ignore them, and so hide a misspelling.
    if schema.get("additionalProperties") or "$ref" in schema:
        return []
    known = schema.get("properties", {})
    return [
        f"params: {algorithm} has no parameter {shorten(repr(name))}; {suggest(name, known)}"
        for name in islice((name for name in params if name not in known), _MAX_FAULTS)
    ]


def _can_be_interrupted(schema: dict[str, Any]) -> bool:
    """`re` may take exponential time, and `$schema` selects a validator with no time limit."""
    nodes = (node for level in json_levels(schema) for node in level if isinstance(node, dict))
    return not any("patternProperties" in node or "$schema" in node for node in nodes)


def _explain(error: ValidationError) -> str:
    # Of the ways that an optional parameter can be wrong, not being null is the least helpful.
    choices = [cause for cause in error.context or () if cause.validator_value != "null"]
    error = best_match(choices) or error
    place = ".".join(["params", *map(str, error.absolute_path)])
    return f"{shorten(place)}: {shorten(error.message)}"


def _run_until(deadline: float, check: Callable[..., Errors], *arguments: Any) -> Errors:
    """Check one keyword, unless time is up."""
    if time.thread_time() > deadline:
        raise TimeoutError
    return check(*arguments)


def _any_of(validator: Any, branches: list[Any], instance: Any, _: Any) -> Errors:
    """The standard `anyOf` keeps every error of every branch. This keeps the first of each."""
    causes = []
    for number, branch in enumerate(branches):
        if (cause := next(validator.descend(instance, branch, schema_path=number), None)) is None:
            return
        causes.append(cause)
    yield ValidationError(f"{instance!r} has none of the allowed forms", context=causes)


def _pattern(_: Any, pattern: str, instance: Any, __: Any) -> Errors:
    """Match as the task will, with pydantic's engine, which takes linear time."""
    matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    if isinstance(instance, str) and not matcher.isinstance_python(instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


_KEYWORDS = {**Draft202012Validator.VALIDATORS, "anyOf": _any_of, "pattern": _pattern}
# These take quadratic time within one keyword, so they are left to the tasks.
_KEYWORDS |= dict.fromkeys(
    ("uniqueItems", "unevaluatedItems", "unevaluatedProperties"), lambda *_: ()
)
