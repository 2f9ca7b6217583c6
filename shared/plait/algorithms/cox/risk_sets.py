"""Who is at risk at each event time.

A *slot* is a time at which some stratum has an event. Slots are numbered by stratum and then by
time, so a row is at risk at a run of them, from `begin` up to but not including `end`. An event
happens at the last slot of its row's run.

If each stratum lies within one part, a task has slots of its own, and nothing about them leaves.
Otherwise the slots are *shared*: the tasks number those of all parts, and pool their sums at each.
"""

import numpy as np

from plait.algorithms.common.follow_up import FollowUp
from plait.algorithms.cox.kernels import Indices, sum_follow_up
from plait.arrays import Floats, Mask, strips
from plait.federation import FederatedTable


class RiskSets:
    """Making one is collective if `is_shared`.

    `rows` are the positions of the rows that are ever at risk, sorted by `end`. Every other array
    about rows is in that order. Those about events cover all parts if the slots are shared.
    """

    def __init__(
        self,
        table: FederatedTable,
        follow_up: FollowUp,
        strata: Indices,
        chosen: Indices,
        is_shared: bool,
    ) -> None:
        self.table, self.is_shared = table, is_shared
        rows = chosen[np.argsort(follow_up.stop[chosen])]
        rows = rows[np.argsort(strata[rows], kind="stable")]
        events = rows[follow_up.is_event[rows]]
        event_strata, event_times, self.event_weights = self.of_all_events(
            "the time, stratum and weight of each event",
            np.array([strata[events], follow_up.stop[events], follow_up.weights[events]]),
        )
        times = np.unique(event_times)
        width = len(times) + 1

        def keys(stratum: Indices, time: Floats) -> Indices:
            return stratum * width + times.searchsorted(time, "right")

        event_keys = keys(event_strata.astype(np.intp), event_times)
        slots, self.event_counts = np.unique(event_keys, return_counts=True)
        self.event_slots = slots.searchsorted(event_keys)
        self.times: Floats = times[slots % width - 1]
        self.opens = np.diff(slots // width, prepend=-1) > 0
        """Whether each slot is the first of its stratum."""
        self.slot_weights = np.bincount(self.event_slots, self.event_weights, len(slots))

        entry = strata[rows] * width
        if follow_up.start is not None:
            entry = keys(strata[rows], follow_up.start[rows])
        begin = slots.searchsorted(entry, "right")
        end = slots.searchsorted(keys(strata[rows], follow_up.stop[rows]), "right")
        is_at_risk = begin < end
        self.rows, self.begin, self.end = rows[is_at_risk], begin[is_at_risk], end[is_at_risk]
        self.is_event, self.weights = follow_up.is_event[self.rows], follow_up.weights[self.rows]
        late = np.flatnonzero(~self.opens[self.begin])
        self.late = late[np.argsort(self.begin[late], kind="stable")]

        rank, size = (table.gate.rank, table.gate.size) if is_shared else (0, 1)
        self.own_slots = slice(len(slots) * rank // size, len(slots) * (rank + 1) // size)
        """The slots whose terms this task adds to a sum over all slots."""

    def of_all_events(self, what: str, own: Floats) -> Floats:
        """`own` has a column for each event here. Shared slots need those of all parts."""
        return np.hstack(self.table.reveal(what, own, row_level=True)) if self.is_shared else own

    def pool(self, sums: Floats) -> Floats:
        """Complete, in place, sums over this part's rows at each slot or in each stratum."""
        return self.table.sum(sums, out=sums) if self.is_shared else sums

    def over_follow_up(self, values: Floats) -> Floats:
        """For each row, the sum of `values` over the slots at which it is at risk."""
        return sum_follow_up(np.ascontiguousarray(values), self.begin, self.end, self.opens)

    def compared_events(self) -> Mask:
        """The rows whose event happens while another is at risk. Only those inform the model."""
        length = len(self.times) + 1
        changes = np.bincount(self.begin, minlength=length) - np.bincount(self.end, None, length)
        at_risk = self.pool(np.cumsum(changes).astype(np.float64))
        return self.is_event & (at_risk[self.end - 1] > 1)

    def arranged(self, columns: Floats) -> Floats:
        """A copy of the rows at risk, in order, less the means of their strata.

        That changes no estimate, and keeps exp(x @ beta) within range.
        """
        width = columns.shape[1]
        places = np.full(len(columns), len(self.rows))  # The other rows go to a spare one.
        places[self.rows] = np.arange(len(self.rows))
        x = np.empty((len(self.rows) + 1, width))
        for strip in strips(*columns.shape):
            x[places[strip]] = columns[strip]
        x = x[:-1]
        strata = (np.cumsum(self.opens) - 1)[self.begin]
        firsts = np.flatnonzero(np.diff(strata, prepend=-1))
        sums = np.zeros((int(self.opens.sum()), width + 1))
        sums[strata[firsts], :-1] = np.add.reduceat(x, firsts)
        sums[:, -1] = np.bincount(strata, minlength=len(sums))
        sums = self.pool(sums)
        means = sums[:, :-1] / sums[:, -1:]
        for strip in strips(*x.shape):
            x[strip] -= means[strata[strip]]
        return x
