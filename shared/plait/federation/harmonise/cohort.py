"""A dataset's cohort: its conditions, and the counts for a flow diagram.

Each step splits the rows that the one before it kept into kept, excluded and unknown. A small count
would follow from the others by subtraction, so the counts around it are withheld with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Mask
from plait.errors import DataError, InputError
from plait.federation.design.build import RowCounts
from plait.federation.design.rows import RowSelection
from plait.federation.harmonise.columns import DerivedColumns
from plait.formula.expression import Call, Expression, names_in, parse_expression
from plait.formula.terms import Variable
from plait.policy import Policy
from plait.spec.harmonising import CohortStep

_COUNTS = ("kept", "excluded", "unknown")


class Cohort:
    """`last_use` has the rows that the job last chose, and those of them that it could use."""

    def __init__(self, steps: Sequence[CohortStep], columns: DerivedColumns) -> None:
        self.steps, self._columns = steps, columns
        self._parsed = [parse_expression(s.where, f"cohort step {s.name!r}") for s in steps]
        self.last_use: tuple[Mask, Mask] | None = None

    def conditions(self) -> list[Expression]:
        """Collective. Each step's condition, over stored columns."""
        conditions = []
        for step, parsed in zip(self.steps, self._parsed, strict=True):
            place = f"cohort step {step.name!r}"
            try:
                for name in set(names_in(parsed)) - {"site"}:
                    self._columns.resolve(name)
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            conditions.append(self._columns.derivations.expand(parsed))
        self._columns.readings(
            [n for c in conditions for n in names_in(c) if n != "site" or n in self._columns]
        )
        for step, condition in zip(self.steps, conditions, strict=True):
            if self._columns.type_of(condition, f"cohort step {step.name!r}") != "boolean":
                raise InputError(f"cohort step {step.name!r} needs a condition, such as age >= 18")
        return conditions

    def flow(self, selection: RowSelection) -> list[dict[str, Any]]:
        """Collective. Each step's pooled counts, or None for those that a policy withholds."""
        used = (name for condition in self._parsed for name in names_in(condition))
        if any(self._columns.problem(each) for name in used for each in self._columns.inputs(name)):
            # A job that needed the cohort has failed by now. `inspect` shows the problem instead.
            return [{"name": step.name, **dict.fromkeys(_COUNTS)} for step in self.steps]
        gate, people = selection.gate, self._columns.people()
        cells = list(self._split(selection))
        members = cells[-1][0]
        chosen, usable = self.last_use or (members, members)
        after = usable, members & ~chosen, chosen & ~usable
        heads = np.array([[people.count(rows) for rows in step] for step in [*cells, after]])
        is_withheld = withhold(gate.sum(heads) if gate.is_pooled else heads, gate.limits)
        asked = zip(cells, is_withheld[:, 0], strict=True)
        is_withheld |= _around([not (is_secret or gate.may_count(c[0])) for c, is_secret in asked])
        is_withheld = gate.any(is_withheld)
        counts = np.array([[rows.sum() for rows in step] for step in cells], np.int64)
        is_counted = not selection.by_columns or gate.rank == 0
        totals = gate.sum(counts * ~is_withheld * is_counted).astype(object)
        totals[is_withheld] = None
        return [
            {"name": step.name, **dict(zip(_COUNTS, row, strict=True))}
            for step, row in zip(self.steps, totals.tolist(), strict=True)
        ]

    def _split(self, selection: RowSelection) -> Iterator[tuple[Mask, Mask, Mask]]:
        """For each step, this part's kept, excluded and unknown rows."""
        steps = [[Variable(c, c, "", "") for c in clauses(each)] for each in self.conditions()]
        selection.load([variable for step in steps for variable in step], [])
        kept = np.ones(selection.rows, bool)
        for step in steps:
            own = [np.asarray(selection.values.get(v, np.ones(selection.rows))) for v in step]
            flags = np.array([np.equal(own, 0).any(axis=0), np.isnan(own).any(axis=0)])
            if selection.by_columns:
                selection.gate.disclose("choosing rows of a table that is split by columns")
                flags = selection.gate.any(flags)
            excluded, unknown = kept & flags[0], kept & ~flags[0] & flags[1]
            kept = kept & ~excluded & ~unknown
            yield kept, excluded, unknown


def clauses(condition: Expression) -> Iterator[Expression]:
    """The sides of `and`, apart, since different parts may hold their columns."""
    if isinstance(condition, Call) and condition.function == "and":
        for side in condition.arguments:
            yield from clauses(side)
    else:
        yield condition


def hide_complements(counts: list[RowCounts]) -> list[RowCounts]:
    """A flow gives the total of the rows left out, so if one part withholds its count, all must."""
    if any(part.incomplete is None for part in counts):
        counts = [replace(part, incomplete=None) for part in counts]
    if any(part.filtered is None for part in counts):
        counts = [replace(part, filtered=None) for part in counts]
    return counts


def withhold(counts: NDArray[np.int64], limits: Policy) -> Mask:
    """Which of the steps' kept, excluded and unknown counts to withhold.

    The last row of `counts` is no step, but what the job then uses, filters out and finds
    incomplete. A result may show those. Steps are joined into runs, of which subtraction tells only
    how many rows they remove together, until that is at least twice the smallest allowed count.
    """
    steps, fewest = len(counts) - 1, limits.min_level_count
    is_small = (counts > 0) & (counts < fewest)
    # People may be both excluded and unknown, by different rows.
    removed = counts[:steps, 1:].max(axis=1) if limits.unit else counts[:steps, 1:].sum(axis=1)
    runs = [[step] for step in range(steps)]
    is_end_withheld = bool(is_small[steps].any() or is_small[steps - 1, 0])

    def is_secret(run: list[int]) -> bool:
        return bool(is_small[run].any()) or (is_end_withheld and run[-1] == steps - 1)

    def is_exposed(run: list[int]) -> bool:
        total = removed[run].max() if limits.unit else removed[run].sum()
        return is_secret(run) and total < 2 * fewest

    while exposed := [at for at, run in enumerate(runs) if is_exposed(run)]:
        if len(runs) == 1:
            is_end_withheld = True
            break
        at = min(exposed[0], len(runs) - 2)
        runs[at : at + 2] = [runs[at] + runs[at + 1]]
    is_withheld = is_small[:steps].copy()
    for run in filter(is_secret, runs):
        is_withheld[run, 1:] = is_withheld[run[:-1], 0] = True
    is_withheld[-1, 0] |= is_end_withheld
    return is_withheld


def _around(is_kept_secret: list[bool]) -> Mask:
    """Some steps' counts of kept rows, with the counts from which those would follow."""
    is_removal_secret = np.array(is_kept_secret) | [False, *is_kept_secret[:-1]]
    return np.column_stack([is_kept_secret, is_removal_secret, is_removal_secret])
