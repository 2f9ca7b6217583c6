"""The loops of a Cox model that NumPy cannot express. `risk_sets` explains slots and their rows.

Running sums are kept as pairs of floats, a rounded sum and its error. So when a row with a very
large risk leaves a risk set, the sum over the others still has all its digits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, Mask
from plait.compiled import compiled

Indices = NDArray[np.intp]


@compiled
def _add(high: Any, low: Any, value: Any) -> tuple[float, float]:
    total = high + value
    added = total - high
    return total, low + ((high - (total - added)) + (value - added))


@compiled
def linear_predictors(x: Floats, beta: Floats) -> Floats:
    """`x @ beta`. Unlike BLAS, it gives equal rows equal values wherever they are."""
    values = np.zeros(len(x))
    for row in range(len(x)):
        total = 0.0
        for column in range(len(beta)):
            total += x[row, column] * beta[column]
        values[row] = total
    return values


@compiled
def sum_risk_sets(
    x: Floats,
    risk: Floats,
    begin: Indices,
    end: Indices,
    late: Indices,
    opens: Mask,
    event_rows: Indices,
    sums: Floats,
) -> None:
    """Fill row t of `sums` with the sums of risk times x, and of risk, over those at risk at t.

    `late` lists the rows that enter after their stratum's first slot, in order of entry. A row is
    also added to the row of `sums` that `event_rows` gives for it, unless that is -1.
    """
    width = x.shape[1]
    high, low = np.zeros(width + 1), np.zeros(width + 1)
    next_in, next_out, count = len(x) - 1, len(late) - 1, 0
    for slot in range(len(opens) - 1, -1, -1):
        while True:
            if next_out >= 0 and begin[late[next_out]] > slot:
                row, sign = late[next_out], -1
                next_out -= 1
            elif next_in >= 0 and end[next_in] > slot:
                row, sign = next_in, 1
                next_in -= 1
            else:
                break
            if count == 0:
                for column in range(width + 1):
                    high[column] = low[column] = 0.0
            count += sign
            weight = sign * risk[row]
            for column in range(width):
                high[column], low[column] = _add(high[column], low[column], weight * x[row, column])
            high[width], low[width] = _add(high[width], low[width], weight)
            if sign > 0 and event_rows[row] >= 0:
                for column in range(width):
                    sums[event_rows[row], column] += weight * x[row, column]
                sums[event_rows[row], width] += weight
        for column in range(width + 1):
            sums[slot, column] = high[column] + low[column] if count else 0.0
        if opens[slot]:
            count = 0


@compiled
def sum_follow_up(values: Floats, begin: Indices, end: Indices, opens: Mask) -> Floats:
    """For each row, the sum of `values` over the slots at which it is at risk."""
    high, low = np.zeros(len(values)), np.zeros(len(values))
    for slot in range(len(values)):
        if opens[slot]:
            high[slot] = values[slot]
        else:
            high[slot], low[slot] = _add(high[slot - 1], low[slot - 1], values[slot])
    sums = np.zeros(len(begin))
    for row in range(len(begin)):
        before, last = begin[row] - 1, end[row] - 1
        if opens[begin[row]]:
            sums[row] = high[last] + low[last]
        else:
            sums[row] = (high[last] - high[before]) + (low[last] - low[before])
    return sums


@compiled
def count_pairs(
    event_slots: Indices,
    event_ranks: Indices,
    event_weights: Floats,
    limits: Indices,
    ranks: Indices,
    weights: Floats,
    rank_count: int,
) -> tuple[float, float]:
    """Pair each row with the events before the slot `limits[row]`. Both are in order of slot.

    Gives the weight of the pairs in which the event has the higher rank, a tie counting half, and
    that of all pairs. A Fenwick tree holds the weight of the events so far, by rank.
    """
    tree, at_rank = np.zeros(rank_count + 1), np.zeros(rank_count)
    event, so_far, concordant, pairs = 0, 0.0, 0.0, 0.0
    for row in range(len(limits)):
        while event < len(event_slots) and event_slots[event] < limits[row]:
            weight, node = event_weights[event], event_ranks[event] + 1
            at_rank[node - 1] += weight
            so_far += weight
            while node <= rank_count:
                tree[node] += weight
                node += node & -node
            event += 1
        below, node = at_rank[ranks[row]] / 2, ranks[row]
        while node > 0:
            below += tree[node]
            node -= node & -node
        concordant += weights[row] * (so_far - below)
        pairs += weights[row] * so_far
    return concordant, pairs
