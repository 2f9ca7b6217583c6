"""Cox's partial likelihood and its derivatives, as this task's terms of sums over all tasks.

A row's *risk* is its weight times exp(x @ beta). Each slot has a *hazard*, the weight of its events
over the total risk there, and a *mean* of x, weighted by risk. A row's *expected* events are its
risk times the hazards that it lived through. Then

    score = X' (events - expected)
    information = X' diag(expected) X - sum over slots of (weight of events) mean mean'

so no slot needs a matrix of its own. Efron's method takes d tied events as d steps, and at step k
removes the share k/d of the risk of those d rows. That moves the slot's mean along one direction,
its *shift*: the mean of all at risk, less that of the tied rows.
"""

import numpy as np

from plait.algorithms.cox.kernels import linear_predictors, sum_risk_sets
from plait.algorithms.cox.risk_sets import RiskSets
from plait.arrays import Floats, strips


class PartialLikelihood:
    """A model and this task's rows at risk. `x` and `offset` are in the order of the risk sets."""

    def __init__(self, sets: RiskSets, x: Floats, offset: Floats | float, efron: bool) -> None:
        self.sets, self.x, self.offset = sets, x, offset
        self.observed = sets.weights * sets.is_event
        is_tied = (sets.event_counts > 1) & efron
        self.tied = np.flatnonzero(is_tied)
        self.tied_rows = np.flatnonzero(sets.is_event & is_tied[sets.end - 1])
        self.tie_of_row = self.tied.searchsorted(sets.end[self.tied_rows] - 1)
        self._counts = counts = sets.event_counts[self.tied]
        self._first_steps = np.cumsum(counts) - counts
        self.tie_of_step = ties = np.repeat(np.arange(len(counts)), counts)
        self.shares = (np.arange(len(ties)) - self._first_steps[ties]) / counts[ties]
        self._event_rows = np.full(len(x), -1)
        self._event_rows[self.tied_rows] = len(sets.times) + self.tie_of_row

    def mean_over_steps(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self._first_steps) / self._counts)

    def sums_at_slots(self, risk: Floats) -> tuple[Floats, Floats]:
        """The sums of risk times x, and of risk: over all at risk, and over each tie's events."""
        sets, slots = self.sets, len(self.sets.times)
        sums = np.zeros((slots + len(self.tied), self.x.shape[1] + 1))
        sum_risk_sets(
            self.x, risk, sets.begin, sets.end, sets.late, sets.opens, self._event_rows, sums
        )
        sums = sets.pool(sums)
        return sums[:slots], sums[slots:]


class Evaluation:
    """The likelihood at some coefficients. Making one is collective if the slots are shared."""

    def __init__(self, model: PartialLikelihood, beta: Floats) -> None:
        self.model, sets = model, model.sets
        self.predictors = linear_predictors(model.x, beta) + model.offset
        self._risk = sets.weights * np.exp(self.predictors)
        at_risk, of_ties = model.sums_at_slots(self._risk)
        totals, self._means = at_risk[:, -1].copy(), at_risk[:, :-1]
        self._means /= totals[:, None]
        self._hazards, logs = sets.slot_weights / totals, np.log(totals)

        tied, ties, average = model.tied, model.tie_of_step, model.mean_over_steps
        self._shifts = self._means[tied] - of_ties[:, :-1] / of_ties[:, -1:]
        removed = model.shares * of_ties[ties, -1]
        left = totals[tied][ties] - removed
        hazards, moves = sets.slot_weights[tied][ties] / left, removed / left
        self._hazards[tied], logs[tied] = average(hazards), average(np.log(left))
        self._means[tied] += average(moves)[:, None] * self._shifts
        moves -= average(moves)[ties]
        self._spreads = sets.slot_weights[tied] * average(moves**2)
        # A tied row is spared some of its slot's hazard.
        self._spared = average(hazards * model.shares)
        self._moved, self._spared_moved = (average(hazards * moves * s) for s in (1, model.shares))

        own = sets.own_slots
        self.log_likelihood = model.observed @ self.predictors - sets.slot_weights[own] @ logs[own]

    def derivatives(self, factors: Floats | None = None) -> tuple[Floats, Floats, Floats]:
        """The score, and the two matrices whose difference is the information.

        With `factors`, each slot's term is multiplied by its factor.
        """
        model, sets = self.model, self.model.sets
        factors = np.ones(len(sets.times)) if factors is None else factors
        expected = self._exposure(self._hazards * factors, self._spared * factors[model.tied])
        score = (model.observed * factors[sets.end - 1] - expected) @ model.x
        own = sets.own_slots
        ties = slice(*model.tied.searchsorted([own.start, own.stop]))
        of_means = _gram(self._means[own], (sets.slot_weights * factors)[own])
        of_means += _gram(self._shifts[ties], (self._spreads * factors[model.tied])[ties])
        return score, _gram(model.x, expected), of_means

    def score_residuals(self) -> Floats:
        """Each row's part in the score, with its effect on the slots' means."""
        model, sets, tied = self.model, self.model.sets, self.model.tied
        martingale = model.observed - self._exposure(self._hazards, self._spared)
        residuals = np.empty(model.x.shape, order="F")
        for at, (means, shifts) in enumerate(zip(self._means.T, self._shifts.T, strict=True)):
            weighted = self._hazards * means
            weighted[tied] += self._moved * shifts
            spared = self._spared * means[tied] + self._spared_moved * shifts
            residuals[:, at] = martingale * model.x[:, at] - model.observed * means[sets.end - 1]
            residuals[:, at] += self._exposure(weighted, spared)
        return residuals

    def _exposure(self, at_slots: Floats, spared: Floats) -> Floats:
        """Each row's risk times the sum over its slots, less what a tied row is spared."""
        sums = self.model.sets.over_follow_up(at_slots)
        sums[self.model.tied_rows] -= spared[self.model.tie_of_row]
        return self._risk * sums


def _gram(rows: Floats, weights: Floats) -> Floats:
    total = np.zeros((rows.shape[1],) * 2)
    for strip in strips(*rows.shape):
        total += rows[strip].T @ (rows[strip] * weights[strip, None])
    return total
