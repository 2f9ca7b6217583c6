"""What several algorithms tell about the rows that they used, in a result or an error."""

from collections import Counter
from typing import Any

import numpy as np

from plait import Task
from plait.arrays import Mask
from plait.errors import DataError
from plait.federation import DesignMatrix


def account(task: Task, design: DesignMatrix, warnings: list[str]) -> dict[str, Any]:
    """The end of a result: which rows were used, and what a reader should be told."""
    is_shared = task.data.axis == "columns"
    used: Counter[str] = Counter()
    for counts in design.counts:
        used[counts.site] = counts.used + (0 if is_shared else used[counts.site])
    dropped = sum(counts.incomplete for counts in design.counts[: 1 if is_shared else None])
    notes = [f"{dropped:,} row(s) with missing values were left out"] if dropped else []
    return {
        "n": design.shape[0],
        "rows_by_site": dict(used),
        "dropped": dropped,
        "warnings": [*warnings, *notes, *design.warnings],
    }


def stored_encoding(design: DesignMatrix) -> dict[str, Any]:
    return {"encoding": design.encoding.model_dump(mode="json", exclude_defaults=True)}


def refuse_rows(task: Task, design: DesignMatrix, faults: Mask, problem: str) -> None:
    """Raise if any row of this task's block is at fault, with the place of the first."""
    if faults.any():
        row = np.flatnonzero(design.kept)[faults.argmax()]
        raise DataError(f"{task.data.columns.place(int(row))}: {problem}")
