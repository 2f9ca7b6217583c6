"""The one way out of a site.

Everything that the table's set-up or a built-in algorithm sends to the other tasks passes through a
`Gate`, which checks the site's policy and then sends. Sums and flags tell about the pooled table.
Anything else is a reveal: it has a name, and the site's audit log lists it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.collective import Group
from plait.errors import DataError
from plait.policy import Policy
from plait.readers.limits import MAX_LEVELS


class Gate:
    """One task's gate. Whatever sends or checks sizes is collective: all ranks call it together."""

    def __init__(self, group: Group, site: str, policy: Policy) -> None:
        self._group, self.site, self.policy = group, site, policy
        self.revealed: list[str] = []
        self.warnings: list[str] = []

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    def sum(
        self, x: ArrayLike, *, rows: int | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """The sum of the ranks' arrays. Give `rows` if `x` covers only some of the rows in use."""
        if rows is not None:
            self.check_size(rows)
        return self._group.all_reduce(x, out=out)

    def any(self, flags: ArrayLike) -> NDArray[np.bool_]:
        """For each flag, whether some rank has set it."""
        return self._group.all_reduce(np.asarray(flags, bool), op="max")

    def union(self, columns: Mapping[str, Mapping[Any, int]]) -> dict[str, dict[Any, int]]:
        """From each column's levels and their counts here, its sorted levels and pooled counts."""
        for name, counts in columns.items():
            _check_level_limit(f"site {self.site!r}, column {name!r}", len(counts))
            self.policy.check_levels(self.site, name, counts.values())
        # Sorted, because the order in which levels occur would tell about the first rows.
        own = [sorted(counts.items()) for counts in columns.values()]
        parts = self.reveal("levels and their counts", own) if columns else []
        pooled = {}
        for at, name in enumerate(columns):
            totals: Counter[Any] = Counter()
            for part in parts:
                totals.update(dict(part[at]))
            _check_level_limit(f"column {name!r}", len(totals))
            pooled[name] = dict(sorted(totals.items()))
        return pooled

    def maximum(self, x: ArrayLike | None, what: str = "minima and maxima") -> NDArray[Any]:
        """The element-wise maximum. It is some row's value, so the policy must allow those.

        A rank that has no values passes None, and so discloses nothing.
        """
        parts = self.reveal(what, None if x is None else np.asarray(x), row_level=x is not None)
        return np.asarray(np.max([part for part in parts if part is not None], axis=0))

    def reveal(self, what: str, value: Any, *, row_level: bool = False) -> list[Any]:
        """Show `value` to all tasks, and get every rank's. `row_level` if it shows single rows."""
        self._declare(what, row_level)
        return self._group.meet(what, value)

    def broadcast(self, what: str, value: Any, root: int = 0, *, row_level: bool = False) -> Any:
        """Reveal the root's `value` alone."""
        if self.rank == root:
            self._declare(what, row_level)
        return self._group.broadcast(value, root)

    def scatter(self, what: str, pieces: Sequence[Any] | None, root: int = 0) -> Any:
        """Reveal each of the root's `pieces` to one rank."""
        if self.rank == root:
            self._declare(what, row_level=False)
        return self._group.scatter(pieces, root)

    def disclose(self, what: str) -> None:
        """Declare that `what` will show values of single rows. This sends nothing."""
        self._declare(what, row_level=True)

    def check_size(self, rows: int | Iterable[int], parameters: int = 0) -> None:
        """Refuse sums over too few of this part's rows, or too few for so many parameters."""
        for count in np.unique(np.asarray(rows)).tolist():
            self.policy.check_rows(self.site, count)
            self.policy.check_parameters(self.site, parameters, count)

    def check_counts(self, name: str, counts: ArrayLike) -> None:
        """Refuse sums by the levels of `name` if one is rare. `counts` lists them in one order."""
        self.policy.check_levels(self.site, name, np.ravel(counts).tolist())

    def warn(self, text: str) -> None:
        """Add a warning to the job's result. Only those of rank 0 get there."""
        if text not in self.warnings:
            self.warnings.append(text)

    def shares_group_with(self, other: "Gate") -> bool:
        return self._group is other._group

    def _declare(self, what: str, row_level: bool) -> None:
        if row_level:
            self.policy.check_row_level(self.site, what)
        if what not in self.revealed:
            self.revealed.append(what)


def _check_level_limit(where: str, levels: int) -> None:
    if levels > MAX_LEVELS:
        raise DataError(
            f"{where}: more than the limit of {MAX_LEVELS:,} levels; leave the column out, "
            "or set its `types` to number if it holds quantities"
        )
