"""The rule `min_difference`: checks a task's rows against its site's ledger as they are put to use.

If any rank has a ledger, all ranks wait for its verdict before they send anything about their rows.
A site's tasks pass their rows to each other through the ledger, since it is their total that shows
in a sum.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import combinations

from plait.api.work import Review
from plait.arrays import Mask
from plait.collective import Group
from plait.federation import FederatedTable
from plait.federation.pooling.protection import parts_overlap
from plait.federation.schema.columns import MADE_INTO
from plait.policy import refuse
from plait.readers import Source
from plait.readers.names import fold
from plait.spec.part import Part
from plait_worker.approvals import Approvals
from plait_worker.site_database import SiteDatabase
from plait_worker.task.ledger import Ledger
from plait_worker.task.row_sets import RowSet, Tags, tag_people, tag_texts

LEDGER_ID = "ledger_id"
"""In a member's `about`: random bytes that name the task in its site's ledger, if there is one."""

_RULE = "min_difference"


class DifferenceCheck:
    """One rank's side. Its checks are collective, also for a rank without a ledger."""

    def __init__(
        self,
        group: Group,
        table: FederatedTable,
        source: Source,
        review: Review,
        database: SiteDatabase,
    ) -> None:
        self._group, self._table, self._source, self._review = group, table, source, review
        self._site, self._policy, self._fewest = (
            table.site,
            table.policy,
            table.policy.min_difference,
        )
        self._ledger, self._approvals = Ledger(database), Approvals(database)
        # Parts that stand side by side hold the same people, so their rows do not add up.
        self._has_siblings = table.axis == "rows" and any(
            count > 1 for count in Counter(member.site for member in group.members).values()
        )
        self._siblings = [m.about for m in group.members if m.site == self._site]
        self._uses = 0
        self._latest: RowSet | None = None

    def check_rows(self, kept: Mask, present: Mapping[str, Mask]) -> None:
        """`kept` marks the rows in use, and `present` those with a value, for each column."""
        self._uses += 1
        use = self._use_of(self._group.members[self._group.rank].about)
        own = self._row_set(kept, present) if self._fewest else None
        is_shared = self._has_siblings and len(self._siblings) > 1
        if own is not None and is_shared:
            self._ledger.put_part(use, own)
        if self._has_siblings:
            self._group.meet("the parts' rows")
        problem = None if own is None else self._enter(use, own, is_shared)
        is_refused = any(self._group.meet("the ledgers' verdicts", problem is not None))
        if own is not None and is_shared:
            self._ledger.remove_part(use)
        if is_refused:
            # A job that has sent nothing must not stand in the way of later ones.
            if own is not None:
                self._ledger.withdraw(use)
            self._group.meet("the ledgers' corrections")
            self._stop(problem)

    def check_sites(self, with_rows: Collection[str]) -> None:
        """Two secure sums that differ by a site give away that site's own, so that needs a yes."""
        if not self._uses:
            return
        job, rows, earlier = self._review.job, self._latest, None
        if self._policy.require_secure and rows is not None and len(rows.rows):
            sites = json.dumps([sorted({m.site for m in self._group.members}), sorted(with_rows)])
            [is_approved] = self._approvals.decisions([self._review.terms.digest()])
            earlier = self._ledger.enter_sites(job, rows, sites, force=bool(is_approved))
            if earlier:
                note = f"job {earlier} used the same rows with other sites; this one has rows at "
                self._approvals.ask(self._review, note + ", ".join(sorted(with_rows)))
        asking = self._group.meet("the sites' verdicts", self._site if earlier else None)
        if names := ", ".join(map(repr, dict.fromkeys(filter(None, asking)))):
            self._stop(
                earlier
                and f"job {earlier} used the same rows with another set of sites; to go ahead, "
                f"run `plait approve {job}` at {names}, and then `plait resume {job}`"
            )

    def may_count(self, rows: Mask) -> bool:
        """Whether the number of some rows may leave. If so they are recorded. Not collective."""
        if not self._fewest:
            return True
        if not self._uses or (self._has_siblings and len(self._siblings) > 1):
            return False
        # No job can withdraw this, as the count is sent straight away.
        return not self._ledger.enter(
            b"", self._review.job, [self._row_set(rows, {})], self._fewest
        )

    def _stop(self, problem: str | None) -> None:
        if problem:
            refuse(self._site, _RULE, problem)
        self._group.meet("a refusal")  # The refusing rank never comes, so this raises.

    def _use_of(self, about: Mapping[str, bytes]) -> bytes:
        return (about.get(LEDGER_ID) or b"") + self._uses.to_bytes(8)

    def _row_set(self, kept: Mask, present: Mapping[str, Mask]) -> RowSet:
        rows, people = self._tags
        masks = {
            MADE_INTO.join(map(fold, label.split(MADE_INTO))): mask[kept]
            for label, mask in present.items()
        }
        return RowSet.of(rows[kept], None if people is None else people[kept], masks)

    @cached_property
    def _tags(self) -> tuple[Tags, Tags | None]:
        salt, ids = self._ledger.salt, self._table.columns.person_ids()
        rows = tag_texts(self._source.open().row_texts(), salt)
        return rows, None if ids is None else tag_people(ids, salt)

    def _enter(self, use: bytes, own: RowSet, is_shared: bool) -> str | None:
        """Record the site's rows, or say what is wrong with them."""
        sets = [own]
        if is_shared:
            found = [self._ledger.get_part(self._use_of(about)) for about in self._siblings]
            parts = [part for part in found if part is not None]
            if len(parts) < len(found):
                return "the site's workers do not all have the same policy and --state folder"
            if parts_overlap(self._siblings) or self._has_near_copies(parts):
                return "two of the job's parts at this site overlap; name each file once"
            # Under plain sums, each part's own sums show too.
            sets = [RowSet.joined(parts), *([] if self._table.gate.is_masked else sets)]
        self._latest = sets[0]
        if conflict := self._ledger.enter(use, self._review.job, sets, self._fewest):
            which = f"with a value of {conflict.column!r}" if conflict.column else "in use"
            few = f"fewer than {self._fewest} {'people' if self._policy.unit else 'rows'}"
            return (
                f"the rows {which} differ from those of job {conflict.job} by {few}; use the same "
                "rows, or rows that differ more (missing values and weights of zero count too)"
            )
        return None

    def _has_near_copies(self, parts: list[RowSet]) -> bool:
        """Whether two parts with different paths hold nearly the same rows, and not just a few."""
        paths = [Part.model_validate(about["part"]).location for about in self._siblings]
        large = [
            (p, rows) for p, rows in zip(paths, parts, strict=True) if rows.size >= self._fewest
        ]
        return any(
            path != other_path and 0 < rows.difference(other) < self._fewest
            for (path, rows), (other_path, other) in combinations(large, 2)
        )
