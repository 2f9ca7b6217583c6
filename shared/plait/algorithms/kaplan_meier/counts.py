"""How many of each group have their event, or are still at risk, at some times.

The counts are those of the pooled rows. That shows the tasks when the events happened, so without
`row_level` it takes secure sums, which hide at which site. The last resort is for groups that each
lie in one part: that part then counts alone, and only its finished curve leaves.
"""

import numpy as np
import polars as pl

from plait.algorithms.common.follow_up import FollowUp, has_fractions
from plait.algorithms.kaplan_meier.event_times import pooled_event_times
from plait.arrays import Floats, Mask
from plait.errors import DataError, PolicyError
from plait.federation import DesignMatrix, FederatedTable

_FEWEST_SITES = 3
_MAX_COUNTS = 20_000_000


class Counts:
    """Collective, and so are its methods. Their arrays have a row for each of the `groups`.

    `fewest` is the number of people that a step of a curve needs, or 0 if every site allows
    `row_level`. Unless `is_pooled`, the rows for other parts' groups are zero.
    """

    def __init__(
        self, table: FederatedTable, design: DesignMatrix, follow_up: FollowUp, groups: list[Mask]
    ) -> None:
        self._table, self._follow_up = table, follow_up
        self._has_weights = design.weights is not None
        order, policy = np.argsort(follow_up.stop), table.policy
        self._rows = [order[rows[order]] for rows in groups]
        own = 0 if policy.row_level or not len(order) else max(policy.min_level_count, 1)
        self.fewest: int = max(table.reveal("how many events a step of a curve needs", own))
        self.is_pooled = not self.fewest or table.is_pooled or self._can_pool(design)
        if self.is_pooled and design.weights is not None:
            people = table.people.by_level(pl.Series(design.weights)).values()
            if min(people, default=np.inf) < max(policy.min_level_count, 2):
                self._disclose("a weight that few rows share", "round the weights")
        self.is_robust = self._has_weights and bool(table.any(has_fractions(follow_up.weights)))
        times = follow_up.stop[follow_up.is_event]
        self.times = pooled_event_times(table, times) if self.is_pooled else np.unique(times)
        if len(groups) > 1 and len(groups) * len(self.times) > _MAX_COUNTS:
            raise DataError(
                f"the groups times the distinct event times come to over {_MAX_COUNTS:,}; "
                "use fewer groups, or round the times, as with `time: ceil(days)`"
            )

    def _can_pool(self, design: DesignMatrix) -> bool:
        """Where each part is judged alone, a group may stand for a site, as with `by: site`."""
        table, sites = self._table, np.array([part.site for part in design.counts])
        own = [len(rows) > 0 for rows in self._rows]
        has_rows = np.array(table.reveal("which groups a part has", own)).T
        if table.is_secure and all(len(set(sites[each])) >= _FEWEST_SITES for each in has_rows):
            return True
        if has_rows.sum(axis=1).max() == 1:
            return False
        way_out = (
            f"a pooled curve needs secure sums, and rows at {_FEWEST_SITES} sites or more; "
            "`by: site` gives each site's own curve"
        )
        if any(own):
            self._disclose("the times of a site's events", way_out)
        return True

    def _disclose(self, what: str, way_out: str) -> None:
        try:
            self._table.disclose(what)
        except PolicyError as error:
            raise PolicyError(f"{error}; {way_out}") from None

    def at_events(self) -> Floats:
        """At each event time: the weight of the events, and of those at risk.

        If `is_robust`, the same sums of squared weights follow.
        """
        weights, is_event = self._follow_up.weights, self._follow_up.is_event
        sums = []
        for values in (weights, weights**2)[: 1 + self.is_robust]:
            sums += [self._ending(values * is_event), self._remaining(values, self.times)]
        return self._pool(np.stack(sums, axis=1))

    def at_risk(self, times: Floats) -> Floats:
        return self._pool(self._remaining(self._follow_up.weights, times))

    def people_with_events(self) -> Floats:
        """At each event time, the people whose first event it is."""
        return self._pool(self._ending(self._one_row_each(self._follow_up.is_event, 1)))

    def people_remaining(self, times: Floats) -> Floats:
        """The people who are followed until each of some times, or longer."""
        every = np.ones(len(self._follow_up.stop), bool)
        return self._pool(self._remaining(self._one_row_each(every, -1), times))

    def totals(self) -> Floats:
        """The rows and the events, unweighted."""
        is_event = self._follow_up.is_event
        return self._pool(np.array([(len(rows), is_event[rows].sum()) for rows in self._rows]))

    def _one_row_each(self, is_chosen: Mask, direction: int) -> Floats:
        """1 for each person's earliest chosen row in a group, or with -1 for their latest."""
        people, marks = self._table.people.codes, np.zeros(len(is_chosen))
        for rows in self._rows:
            rows = rows[is_chosen[rows]][::direction]
            marks[rows if people is None else rows[np.unique_all(people[rows]).indices]] = 1
        return marks

    def _ending(self, values: Floats) -> Floats:
        """The sum of `values` at each event time. They are 0 for rows without an event."""
        stop, sums = self._follow_up.stop, np.zeros((len(self._rows), len(self.times)))
        for total, rows in zip(sums, self._rows, strict=True):
            rows = rows[values[rows] != 0]
            np.add.at(total, self.times.searchsorted(stop[rows]), values[rows])
        return sums

    def _remaining(self, values: Floats, times: Floats) -> Floats:
        """The sum of `values` over the rows at risk at each time."""
        stop = self._follow_up.stop
        return np.array(
            [
                np.append(np.cumsum(values[rows][::-1])[::-1], 0)[stop[rows].searchsorted(times)]
                for rows in self._rows
            ]
        )

    def _pool(self, sums: Floats) -> Floats:
        if not self.is_pooled:
            return sums
        # Secure sums of integers are quicker.
        own = sums.astype(np.float64 if self._has_weights else np.int64)
        return self._table.sum(own).astype(np.float64)
