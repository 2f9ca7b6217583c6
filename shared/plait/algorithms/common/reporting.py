"""What several algorithms tell about the rows that they used, in a result or an error."""

from typing import Any, Literal

import numpy as np

from plait import Task
from plait.arrays import Mask
from plait.errors import DataError
from plait.federation import DesignMatrix


def account(task: Task, design: DesignMatrix, warnings: list[str]) -> dict[str, Any]:
    """The end of a result: which rows were used, and what a reader should be told."""
    lost = list(by_site(task, design, "incomplete").values())[
        : 1 if task.data.axis == "columns" else None
    ]
    dropped = None if None in lost else sum(filter(None, lost))
    note = "some rows" if dropped is None else f"{dropped:,} row(s)"
    notes = [f"{note} with missing values were left out"] if dropped != 0 else []
    return {
        "n": design.shape[0],
        "rows_by_site": by_site(task, design, "used"),
        "dropped": dropped,
        "warnings": [*warnings, *notes, *design.warnings],
    }


def by_site(
    task: Task, design: DesignMatrix, what: Literal["used", "incomplete", "filtered"]
) -> dict[str, int | None]:
    """Each site's number of such rows, or None where a part's policy finds it too small to tell."""
    totals: dict[str, int | None] = {}
    for part in design.counts:
        count = None if what == "used" and part.is_small else getattr(part, what)
        before = totals.get(part.site, 0) if task.data.axis == "rows" else 0
        totals[part.site] = None if count is None or before is None else before + count
    return totals


def stored_encoding(design: DesignMatrix) -> dict[str, Any]:
    return {"encoding": design.encoding.model_dump(mode="json", exclude_defaults=True)}


def refuse_rows(task: Task, design: DesignMatrix, faults: Mask, problem: str) -> None:
    """Raise if any row of this task's block is at fault, with the place of the first."""
    if faults.any():
        row = np.flatnonzero(design.kept)[faults.argmax()]
        raise DataError(f"{task.data.columns.place(int(row))}: {problem}")
