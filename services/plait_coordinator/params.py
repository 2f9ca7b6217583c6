"""Checks a job's params against the JSON Schema that a worker registered for its algorithm."""

from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import ValidationError, best_match
from referencing import Registry

from plait.spec.strict import suggest


def faults_of(algorithm: str, schema: dict[str, Any], params: dict[str, Any]) -> list[str]:
    try:
        return _faults(algorithm, schema, params)
    except Exception:
        # A site wrote the schema, which may be anything. Each task checks its params too.
        return []


def _faults(algorithm: str, schema: dict[str, Any], params: dict[str, Any]) -> list[str]:
    # A model that says nothing of other fields would ignore them, and so hide a misspelling.
    if not schema.get("additionalProperties") and "$ref" not in schema:
        known = schema.get("properties", {})
        if unknown := [name for name in params if name not in known]:
            return [
                f"params: {algorithm} has no parameter {name!r}; {suggest(name, known)}"
                for name in unknown
            ]
    # With a registry of its own, the validator never fetches a `$ref` from the network.
    errors = Draft202012Validator(schema, registry=Registry()).iter_errors(params)
    return [_explain(error) for error, _ in zip(errors, range(10), strict=False)]


def _explain(error: ValidationError) -> str:
    # Of the ways that an optional parameter can be wrong, not being null is the least helpful.
    choices = [cause for cause in error.context or () if cause.validator_value != "null"]
    error = best_match(choices) or error
    place = ".".join(["params", *map(str, error.absolute_path)])
    message = error.message if len(error.message) <= 300 else f"...{error.message[-200:]}"
    return f"{place}: {message}"
