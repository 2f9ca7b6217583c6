"""The sites of a dataset side by side, and a cohort's flow, as text to read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait_cli.terminal import plain, table

_MOST_LEVELS = 4


def comparison(found: Mapping[str, Any]) -> Iterator[str]:
    rows = [[column["name"], *map(_cell, column["sites"])] for column in found["columns"]]
    more = f"\n... and {found['left_out']} more columns" if found["left_out"] else ""
    yield table([["column", *found["sites"]], *rows]) + more
    lines = [f"Mismatch: {plain(mismatch['message'])}" for mismatch in found["mismatches"]]
    yield "\n".join(lines) or "No mismatch shows in what the sites allow to be seen."


def flow(steps: Sequence[Mapping[str, Any]]) -> str:
    counts = ("kept", "excluded", "unknown")
    rows = [[step["name"], *(step[count] for count in counts)] for step in steps]
    note = "\nNA: withheld by a site's policy, or not known" * any(None in row for row in rows)
    return table([["cohort", *counts], *rows], "<>>>") + note


def is_flow(value: Any) -> bool:
    """Users' algorithms may have something else under that name."""
    fields = {"name", "kept", "excluded", "unknown"}
    return isinstance(value, list) and all(
        isinstance(s, dict) and s.keys() == fields for s in value
    )


def _cell(profile: Mapping[str, Any] | None) -> str:
    if profile is None:
        return "-"
    if levels := profile.get("levels"):
        has_more = len(levels) > _MOST_LEVELS or "withheld" in profile
        return ", ".join([*levels[:_MOST_LEVELS], *["..."] * has_more])
    if "typical" in profile:
        return f"around {profile['typical']:g}"
    if "withheld" in profile:
        return f"{profile['type']}, withheld"
    return "empty" if "levels" in profile else str(profile["type"])
