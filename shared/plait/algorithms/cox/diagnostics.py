"""How well a fitted Cox model orders the events, and whether its effects change with time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.algorithms.common.term_tests import chi_square_test, quadratic_form
from plait.algorithms.cox.fit import CoxFit
from plait.algorithms.cox.kernels import Indices, count_pairs
from plait.arrays import Floats, Mask

_VANISHING = 1e-9  # of a variance, before what the model's own terms explain is taken out


def concordance(fit: CoxFit) -> float:
    """Collective. Harrell's C, over pairs of an event and a row that outlasts it in its stratum.

    Each task pairs its own rows with all events. A row's pairs are those with the events before its
    run of slots ends, less those before it begins.
    """
    sets, scores = fit.model.sets, fit.at.predictors
    [of_events] = sets.of_all_events("the risk score of each event", scores[None, sets.is_event])
    levels, ranks = np.unique(np.append(scores, of_events), return_inverse=True)
    order = np.argsort(sets.event_slots, kind="stable")
    events = sets.event_slots[order], ranks[len(scores) :][order], sets.event_weights[order]

    def pairs_before(limits: Indices) -> Floats:
        rows = np.flatnonzero(limits)
        rows = rows[np.argsort(limits[rows], kind="stable")]
        own = limits[rows], ranks[rows], sets.weights[rows]
        return np.array(count_pairs(*events, *own, len(levels)))

    concordant, pairs = sets.table.sum(
        pairs_before(sets.end - sets.is_event) - pairs_before(sets.begin)
    )
    return float(concordant / pairs)


def proportional_hazards(
    fit: CoxFit, terms: Mapping[str, Mask], transform: str
) -> list[dict[str, Any]]:
    """Collective. Grambsch and Therneau's score test of adding x times a function of time.

    There is a test for each term, and then one for all together.
    """
    sets, kept, own = fit.model.sets, fit.newton.kept, fit.model.sets.own_slots
    times = np.log(sets.times) if transform == "log" else sets.times
    counts = sets.event_counts[own]
    total, events = sets.table.sum(np.array([counts @ times[own], counts.sum()], np.float64))
    times = times - total / events
    # Times that differ from their mean by its rounding error alone say nothing.
    times[np.abs(times) < 1e-12 * abs(total / events)] = 0
    score, squares, of_means = fit.at.derivatives(times)
    both = [score, squares - of_means, np.subtract(*fit.at.derivatives(times**2)[1:])]
    sums = sets.table.sum(np.vstack(both))[:, kept]
    cross, information = (half[kept] for half in np.split(sums[1:], 2))
    explained = cross @ fit.factor.inverse
    variance = information - explained @ explained.T
    variance[variance.diagonal() <= _VANISHING * information.diagonal()] = np.nan
    if fit.newton.outcome != "converged":
        variance[:] = np.nan
    return [
        chi_square_test(name, quadratic_form(sums[0, at], variance[np.ix_(at, at)]), int(at.sum()))
        for name, columns in [*terms.items(), ("GLOBAL", kept)]
        for at in [columns[kept]]
    ]
