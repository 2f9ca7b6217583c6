"""The one way out of a site.

Everything that the table's set-up or a built-in algorithm sends to the other tasks passes through a
`Gate`, which checks the site's policy and then sends. Sums and flags tell about the pooled table.
Anything else is a reveal: it has a name, and the site's audit log lists it.

Under secure sums no rank sees another's term of a sum. If all sites agree, the policy's limits then
apply to pooled counts, and each site judges those to which it has added some rows.
"""

import hashlib
import io
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.arrays import Floats, Mask, triangular
from plait.collective import Group
from plait.errors import DataError, PolicyError
from plait.federation.pooling.level_table import Count, LevelTable
from plait.federation.pooling.people import People
from plait.federation.pooling.protection import Protection
from plait.policy import Policy
from plait.readers.limits import MAX_LEVELS
from plait.transport import values

Levels = Mapping[str, Mapping[Any, int]]
"""For each of some columns, how often each level occurs."""


class Gate:
    """One task's gate. Whatever sends or checks counts is collective: all ranks call it together.

    `people` are those of the rows that were last put to use. Where a site keeps a ledger, every
    rank has two more collective checks. `check_rows` gets the rows that are put to use and, for
    each column that is summed, the rows with a value. `check_sites` gets the sites that have rows.
    `may_count` asks the ledger about rows that are only counted.
    """

    def __init__(self, group: Group, site: str, policy: Policy) -> None:
        self._group, self.site, self.policy = group, site, policy
        self._protection = Protection()
        self._on_plain: Callable[[], None] = lambda: None
        self.is_pooled = self.is_secure = False
        self.people = People()
        self.has_rows_in_use = False
        self.rows_in_use = 0
        self.check_rows: Callable[[Mask, Mapping[str, Mask]], None] | None = None
        self.check_sites: Callable[[Collection[str]], None] | None = None
        self.may_count: Callable[[Mask], bool] = lambda rows: True
        self.warnings: list[str] = []

    def protect(self, protection: Protection, on_plain: Callable[[], None]) -> None:
        """`on_plain` is called if too few sites turn out to have rows for sums to be secure."""
        self._protection, self._on_plain = protection, on_plain
        self.is_pooled, self.is_secure = protection.is_pooled, protection.is_masked

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def is_masked(self) -> bool:
        return self._protection.is_masked

    @property
    def limits(self) -> Policy:
        """The limits by which to decide what to withhold. If pooled, all ranks have the same."""
        return self._protection.limits if self.is_pooled else self.policy

    def sum(
        self, x: ArrayLike, *, rows: int | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """The sum of the ranks' arrays. Give `rows` if `x` covers only some of the rows in use."""
        if rows is not None:
            self.check_size(rows)
        if self.is_masked:
            return self._group.secure_sum(x, out)
        return self._group.all_reduce(x, out=out)

    def any(self, flags: ArrayLike) -> NDArray[np.bool_]:
        """For each flag, whether some rank has set it."""
        if self.is_masked:
            return self._group.secure_any(flags)
        return np.asarray(self._group.all_reduce(np.asarray(flags, bool), op="max"))

    def factor(self, r: Floats) -> Floats:
        """The R of a QR factorisation of all parts' rows, from that of this part's."""
        if self.is_masked:
            from plait.federation.pooling.factors import pool_factor  # Numba is slow to import.

            return pool_factor(self._group, r)
        square = np.pad(r, ((0, r.shape[1] - len(r)), (0, 0)))
        return triangular(np.vstack(self.reveal("a factor of the sums of products", square)))

    def union(
        self, rows: Levels, people: Levels | None = None, at_least: Mapping[str, int] | None = None
    ) -> dict[str, dict[Any, int]]:
        """Each column's sorted levels with their pooled counts. The policy may refuse a rare one.

        A level with fewer pooled rows than `at_least` gives for its column is left out.
        """
        if not rows:
            return {}
        least = [(at_least or {}).get(name, 0) for name in rows]
        own = []
        for name, counts in rows.items():
            _check_level_limit(f"site {self.site!r}, column {name!r}", len(counts))
            heads = (
                people[name] if people else {v: self.people.fewest_in(n) for v, n in counts.items()}
            )
            if not self.is_pooled:
                self.policy.check_levels(self.site, name, (heads[level] for level in counts))
            own.append({level: Count(count, heads[level]) for level, count in counts.items()})
        pooled: list[Counter[Any]] = [Counter() for _ in rows]
        if self.is_masked:
            table, names = LevelTable(self._group, own), list(rows)
            kept = {tag: n for tag, n in table.pooled.items() if n.rows >= least[tag[0]]}
            for tag in sorted(kept.keys() & table.own.keys()) if self.is_pooled else ():
                self.policy.check_levels(self.site, names[tag[0]], [kept[tag].people], pooled=True)
            for tag, level in table.names(kept).items():
                pooled[tag[0]][level] = kept[tag].rows
        else:
            # Sorted, because the order in which levels occur would tell about the first rows.
            sent = [sorted(counts.items()) for counts in rows.values()]
            for part in self.reveal("levels and their counts", sent):
                for totals, counts in zip(pooled, part, strict=True):
                    totals.update(dict(counts))
        for name, totals in zip(rows, pooled, strict=True):
            _check_level_limit(f"column {name!r}", len(totals))
        return {
            name: {level: count for level, count in sorted(totals.items()) if count >= fewest}
            for name, totals, fewest in zip(rows, pooled, least, strict=True)
        }

    def tally(self, columns: Sequence[Mapping[Any, int]], *, named: bool) -> list[dict[Any, int]]:
        """Under pooled counts, each column's pooled levels, rare ones included.

        With `named`, the levels that the limits let be named are. The others are opaque tuples.
        """
        assert self.is_pooled
        table = LevelTable(self._group, [{v: Count(n, n) for v, n in c.items()} for c in columns])
        levels, limits = Counter(tag[0] for tag in table.pooled), self.limits
        names = table.names(
            tag
            for tag, count in table.pooled.items()
            if named and limits.allows_count(count.people) and limits.allows_levels(levels[tag[0]])
        )
        pooled: list[dict[Any, int]] = [{} for _ in columns]
        for tag, count in table.pooled.items():
            pooled[tag[0]][names.get(tag, tag)] = count.people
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
        return self._group.meet("a broadcast", value if self.rank == root else None)[root]

    def assume_same(self, value: Any) -> None:
        """Send a digest of `value` with the next call, which is a mismatch if the ranks' differ."""
        values.dump(value, sink := io.BytesIO())
        self._group.assume(hashlib.sha256(sink.getbuffer()).digest()[:16])

    def scatter(self, what: str, pieces: Sequence[Any] | None, root: int = 0) -> Any:
        """Reveal each of the root's `pieces` to one rank."""
        if self.rank == root:
            self._declare(what, row_level=False)
        return self._group.deal(what, pieces, root)

    def disclose(self, what: str) -> None:
        """Declare that `what` will show values of single rows. This sends nothing."""
        self._declare(what, row_level=True)

    def admit(self, what: str, rows: int, value: Any) -> list[Any]:
        """Reveal `value`, which tells how many `rows` this part has in use, if those are enough.

        Sums are secure only while enough sites have enough rows, since all sites but one can work
        out the last one's term. With None for `value`, only that is settled.
        """
        self.rows_in_use = rows
        if not self.is_masked:
            self._check_part(rows)
            return [] if value is None else self.reveal(what, value)
        limits, people = self._protection.limits, self.people.fewest_in(rows)
        is_enough = people >= max(limits.min_rows, 1)
        parts = self.reveal(what, [is_enough, [value] if is_enough or not rows else None])
        members = zip(self._group.members, parts, strict=True)
        with_rows = {member.site for member, (counts, _) in members if counts}
        if len(with_rows) < limits.min_sites:
            reason = (
                f"fewer than {limits.min_sites} sites have {max(limits.min_rows, 1)} rows in use"
            )
            self._protection.accept_plain(self.site, self.policy, reason)
            self.is_pooled = self.is_secure = False
            self._on_plain()
        if self.check_sites:
            self.check_sites(with_rows)
        if not self.is_pooled:
            self._check_part(rows)
        if value is None or all(told for _, told in parts):
            return [] if value is None else [told[0] for _, told in parts]
        return self.reveal(what, value)

    def check_size(self, rows: ArrayLike, parameters: int = 0, total: int | None = None) -> None:
        """Refuse sums over too few `rows`, or over too few for so many parameters.

        If all ranks know the `total` of their `rows` already, giving it can save a round.
        """
        people = [self.people.fewest_in(count) for count in np.ravel(rows).tolist()]
        if total is not None and self.is_pooled and self.limits.unit is None:
            counts = [total if count else 0 for count in people]
        else:
            counts = self.judged(people)
        for count in set(counts):
            self.policy.check_rows(self.site, count, pooled=self.is_pooled)
            self.policy.check_parameters(self.site, parameters, count, pooled=self.is_pooled)

    def check_chosen(self, is_chosen: Mask) -> None:
        """As `check_size`, for some of the rows in use, whose people it can count exactly."""
        [count] = self.judged([self.people.count(is_chosen)])
        self.policy.check_rows(self.site, count, pooled=self.is_pooled)

    def check_counts(self, columns: Mapping[str, ArrayLike]) -> None:
        """Refuse sums by levels if one is rare. All ranks list the levels' counts in one order."""
        names = [name for name, counts in columns.items() for _ in range(np.size(counts))]
        own = [count for counts in columns.values() for count in np.ravel(counts).tolist()]
        for name, count in zip(names, self.judged(own), strict=True):
            self.policy.check_levels(self.site, name, [count], pooled=self.is_pooled)

    def fewest_rows(self) -> int:
        """How many rows surely cover `min_rows` people, and at least 2."""
        fewest = max(self.limits.min_rows, self.limits.min_level_count, 2)
        if not (self.is_pooled and self.limits.unit):
            return self.people.most_rows(fewest - 1) + 1
        exceeded = self.any(self.people.most_rows(1) > 2 ** np.arange(40))
        return int((fewest - 1) * 2 ** exceeded.sum() + 1)

    def warn(self, text: str) -> None:
        """Add a warning to the job's result. Only those of rank 0 get there."""
        if text not in self.warnings:
            self.warnings.append(text)

    def shares_group_with(self, other: "Gate") -> bool:
        return self._group is other._group

    def judged(self, own: list[int]) -> list[int]:
        """The counts for this site's policy: its own, or the pooled ones that it has a share in."""
        if not (self.is_pooled and own):
            return own
        return list((self.sum(np.array(own, np.int64)) * np.sign(own)).tolist())

    def _check_part(self, rows: int) -> None:
        try:
            self.check_size(rows)
        except PolicyError as error:
            raise PolicyError(f"{error}; select more rows, or leave that part out") from None

    def _declare(self, what: str, row_level: bool) -> None:
        if row_level:
            self.policy.check_row_level(self.site, what)
        self._group.note_reveal(what)


def _check_level_limit(where: str, levels: int) -> None:
    if levels > MAX_LEVELS:
        raise DataError(
            f"{where}: more than the limit of {MAX_LEVELS:,} levels; leave the column out, "
            "or set its `types` to number if it holds quantities"
        )
