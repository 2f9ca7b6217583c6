"""Reads the YAML or JSON file of a job or a dataset.

PyYAML follows YAML 1.1, in which `1e-8` is text, `NO` is false, `010` is 8 and the later of two
equal keys silently wins. Each of these would change a job's meaning unnoticed. So unquoted values
are typed here by JSON's rules, and a repeated key is an error.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from plait.errors import InputError

_TAG = "tag:yaml.org,2002:"
_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9](_?[0-9])*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(rf"({form})\Z")) for name, form in _PLAIN_VALUES.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def read_value(text: str) -> Any:
    """One value from the command line, typed as it would be in a job's file."""
    try:
        return json.loads(json.dumps(yaml.load(text, _Loader), allow_nan=False))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise InputError(f"{text!r} is not a value that a job's file could hold") from None


def read_document(path: Path) -> dict[str, Any]:
    """The file's fields, as values that JSON can carry."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            document = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            document = yaml.load(text, _Loader)
        document = json.loads(json.dumps(document, allow_nan=False))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(f"{path}{place}: {error.problem}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}, {place}: {error.msg}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold fields, written as `name: value`")
    return document
