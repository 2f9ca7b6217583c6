"""The pooled figures of some cells, from sums. A cell is one column in one group, or overall.

A figure to which some part withholds its share is None: it is never taken over the other parts,
and they do not send their shares of it either.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from plait.algorithms.describe.withholding import Permission
from plait.federation import FederatedTable, count_levels, level_name


@dataclass
class Cell:
    """`own` is this part's values, and `permission` its own or the pooled one.

    `withheld` is what any part withholds.
    """

    column: str
    group: str | None
    own: pl.Series
    permission: Permission
    figures: dict[str, Any]
    withheld: set[str] = field(default_factory=set)


def add_counts(table: FederatedTable, cells: Sequence[Cell]) -> None:
    shown = [cell for cell in cells if "counts" not in cell.withheld]
    own = np.array([(cell.own.count(), cell.own.null_count()) for cell in shown], np.int64)
    for cell, (count, missing) in zip(shown, table.sum(own).tolist(), strict=True):
        cell.figures |= {"count": count, "missing": missing}


def add_levels(table: FederatedTable, cells: Sequence[Cell], levels: dict[str, list[Any]]) -> None:
    """A part with unnamed levels may hold any that it does not name, so those get no count."""
    slots = [(cell, level) for cell in cells for level in levels[cell.column]]
    if not slots:
        return
    allowed = [
        c.permission.levels.get(level, None if c.permission.unnamed else 0) for c, level in slots
    ]
    flags = [
        [level in cell.permission.levels for cell, level in slots],
        [n is None for n in allowed],
    ]
    is_named, is_withheld = np.array(flags) if table.is_pooled else table.any(flags)
    own = {id(cell): count_levels(cell.own) for cell in cells if cell.permission.levels}
    counts = [own.get(id(cell), {}).get(level, 0) for cell, level in slots]
    totals = table.sum(np.array(counts, np.int64) * ~is_withheld).tolist()
    for at in np.flatnonzero(is_named):
        cell, level = slots[at]
        cell.figures["levels"][level_name(level)] = None if is_withheld[at] else totals[at]


def add_numbers(table: FederatedTable, cells: Sequence[Cell], probabilities: list[float]) -> None:
    """Deviations from a rough mean are summed, so that data far from zero keeps its digits."""
    names = [level_name(probability) for probability in probabilities]
    for cell in cells:
        cell.figures |= dict.fromkeys(["mean", "std", "min", "max"])
        cell.figures["quantiles"] = dict.fromkeys(names)
    cells = [cell for cell in cells if cell.figures["count"] and "moments" not in cell.withheld]
    if not cells:
        return
    values = [cell.own.drop_nulls().to_numpy() for cell in cells]
    counts = np.array([cell.figures["count"] for cell in cells])
    rough = table.sum([own.sum() for own in values]) / counts
    deviations = (own - mean for own, mean in zip(values, rough, strict=True))
    first, second = table.sum([(own.sum(), np.sum(own**2)) for own in deviations]).T
    variances = np.maximum(second - first**2 / counts, 0) / np.where(counts > 1, counts - 1, np.nan)
    for cell, mean, variance in zip(cells, rough + first / counts, variances, strict=True):
        cell.figures |= {"mean": mean, "std": np.sqrt(variance)}

    exact = [at for at, cell in enumerate(cells) if "extremes" not in cell.withheld]
    found = table.quantiles([values[at] for at in exact], [0, 1, *probabilities])
    for at, (low, high, *quantiles) in zip(exact, found.tolist(), strict=True):
        figures = {"min": low, "max": high, "quantiles": dict(zip(names, quantiles, strict=True))}
        cells[at].figures |= figures

    if table.is_pooled and probabilities and len(exact) < len(cells):
        bounded = table.bounded_quantiles(values, probabilities)
        for cell, found_here in zip(cells, bounded, strict=True):
            for name, (estimate, low, high) in zip(names, found_here, strict=True):
                cell.figures["quantiles"][name] = None if np.isnan(estimate) else estimate
                if low < high:
                    cell.figures.setdefault("quantile_bounds", {})[name] = [low, high]
