"""The rows of one fit, which are all those in use or a subgroup's, and what the fit gives."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import numpy as np

from plait import Task
from plait.algorithms.common.follow_up import FollowUp, has_fractions
from plait.algorithms.common.sandwich import (
    cluster_warnings,
    require_clusters,
    sandwich_root,
    vanishing,
)
from plait.algorithms.common.term_tests import term_columns
from plait.algorithms.common.wald import covariance_from, wald_terms
from plait.algorithms.cox.diagnostics import concordance, proportional_hazards
from plait.algorithms.cox.fit import CoxFit
from plait.algorithms.cox.kernels import Indices
from plait.algorithms.cox.likelihood import PartialLikelihood
from plait.algorithms.cox.params import CoxParams
from plait.algorithms.cox.risk_sets import RiskSets
from plait.algorithms.cox.strata import Strata
from plait.arrays import Floats, Mask
from plait.errors import PolicyError
from plait.federation import DesignMatrix, Subgroup
from plait.fields import listed

_FEW_EVENTS_FOR_A_TERM = 5
_DOUBTFUL_P_VALUE = 0.01


class Sample:
    """Making one is collective, and the policy judges its events as it has judged its rows."""

    def __init__(
        self,
        task: Task,
        params: CoxParams,
        design: DesignMatrix,
        follow_up: FollowUp,
        strata: Strata,
        group: Subgroup | None = None,
    ) -> None:
        self._task, self._params, self._design, self._group = task, params, design, group
        self.names = design.names[1:]
        self._rows = np.flatnonzero(group.rows) if group else np.arange(len(design.local))
        self._clusters = group.clusters if group else design.clusters
        require_clusters(self._clusters, f"subgroup {group.name!r}" if group else "the rows used")
        self._sets = sets = RiskSets(
            task.data, follow_up, strata.codes, self._rows, strata.is_shared
        )
        self.compared_events = self._judge_events(sets.rows[sets.compared_events()])
        self.size = group.size if group else design.shape[0]
        weights = follow_up.weights[self._rows]
        events, weight = task.data.sum([sets.is_event.sum(), weights.sum()])
        self.events, self._mean_weight = int(events), weight / self.size
        self.is_robust = bool(self._clusters or task.data.any(has_fractions(weights)))

    def _judge_events(self, rows: Indices) -> int:
        """Refuse too few events. It gives the number of people who have one, in all parts."""
        table, is_chosen = self._task.data, np.zeros(len(self._design.local), bool)
        is_chosen[rows] = True
        own = table.people.count(is_chosen)

        def check(count: int, pooled: bool) -> None:
            try:
                table.policy.check_rows(table.site, count, pooled=pooled)
                table.policy.check_parameters(table.site, len(self.names), count, pooled=pooled)
            except PolicyError as error:
                place = f"subgroup {self._design.by} = {self._group.name}: " if self._group else ""
                counted = "a Cox model counts only the rows that end in an event"
                raise PolicyError(f"{place}{error}; {counted}") from None

        if not (self._group.is_pooled if self._group else table.is_pooled):
            check(own, pooled=False)
        total = int(table.sum(np.array([own]))[0])
        check(total if own else 0, pooled=True)
        return total

    def likelihood(self) -> PartialLikelihood:
        """Collective. It holds a copy of the rows."""
        sets, design = self._sets, self._design
        offset = 0.0 if design.offset is None else sets.arranged(design.offset[:, None])[:, 0]
        x = sets.arranged(design.local[:, 1:])
        return PartialLikelihood(sets, x, offset, self._params.ties == "efron")

    def full_fit(self, model: PartialLikelihood) -> CoxFit:
        return self._fit(model, np.ones(len(self.names), bool), self._summary)

    def fit_without(self, model: PartialLikelihood, columns: Mask) -> CoxFit:
        """A fit that gives just what a likelihood-ratio test needs."""

        def summary(fit: CoxFit) -> dict[str, Any]:
            has_ended = fit.newton.outcome in ("converged", "separated")
            deviance = fit.newton.deviance if has_ended else np.nan
            return {"deviance": deviance, "rank": int(fit.newton.kept.sum())}

        return self._fit(model, ~columns, summary)

    def _fit(
        self, model: PartialLikelihood, wanted: Mask, conclude: Callable[[CoxFit], Any]
    ) -> CoxFit:
        return CoxFit(self._task, model, wanted, self._mean_weight, self._params.max_iter, conclude)

    def terms(self, *, droppable: bool = False) -> dict[str, Mask]:
        found = term_columns(self._design.encoding, droppable=droppable)
        return {name: columns[1:] for name, columns in found.items()}

    def _summary(self, fit: CoxFit) -> dict[str, Any]:
        newton, params, kept = fit.newton, self._params, fit.newton.kept
        covariance = covariance_from(fit.factor.inverse, kept)
        is_exact = np.zeros(len(kept), bool)
        if self.is_robust and kept.any():
            model_based, covariance = covariance, self._robust_covariance(fit)
            is_exact = vanishing(covariance, model_based) & ~fit.infinite
        covariance[fit.infinite | is_exact] = covariance[:, fit.infinite | is_exact] = np.nan
        estimates = np.where(kept, newton.beta, np.nan)
        hazards = proportional_hazards(fit, self.terms(), params.time_transform)
        unsettled = fit.infinite if fit.infinite.any() else newton.unsettled(newton.step)
        return {
            "terms": wald_terms(self.names, estimates, covariance, params.conf_level, ratios=True),
            "covariance": covariance,
            "se": "robust" if self.is_robust else "model",
            **({"clusters": self._clusters.count} if self._clusters else {}),
            "aliased": list(compress(self.names, ~kept)),
            "infinite": list(compress(self.names, fit.infinite)),
            "not_comparable": list(compress(self.names, unsettled | fit.confounded)),
            "n": self.size,
            "events": self.events,
            "log_likelihood": -newton.deviance / 2,
            "null_log_likelihood": -fit.null_deviance / 2,
            "aic": newton.deviance + 2 * int(kept.sum()),
            "concordance": concordance(fit),
            "proportional_hazards": hazards,
            "iterations": newton.iterations,
            "converged": newton.outcome == "converged",
            "warnings": list(self._warnings(fit, is_exact, hazards)),
        }

    def _robust_covariance(self, fit: CoxFit) -> Floats:
        kept = fit.newton.kept
        scores = np.zeros((len(self._rows), int(kept.sum())))
        scores[self._rows.searchsorted(self._sets.rows)] = fit.at.score_residuals()[:, kept]
        root = sandwich_root(self._task, fit.factor.inverse, [scores], self._clusters)
        return covariance_from(root, kept)

    def _warnings(
        self, fit: CoxFit, is_exact: Mask, hazards: list[dict[str, Any]]
    ) -> Iterator[str]:
        def named(columns: Mask) -> str:
            return listed(list(compress(self.names, columns)))

        kept = fit.newton.kept
        if not self.compared_events:
            yield "no event happens while another row is at risk, so nothing is estimated"
            return
        if not kept.all():
            yield (
                "aliased, being collinear with earlier terms or the same within each stratum, and "
                f"so not estimated: {named(~kept)}"
            )
        if fit.infinite.any():
            yield (
                "monotone likelihood: no finite estimate exists, and the numbers mean nothing, "
                f"for: {named(fit.infinite)}. A level may have no events, or a term may order them "
                "perfectly; merge levels, or leave the term out"
            )
        elif fit.newton.outcome == "exhausted":
            yield f"the fit did not converge in {fit.newton.iterations} iterations; see `max_iter`"
        elif fit.newton.outcome != "converged":
            yield "the fit did not converge; look for a term with extreme values"
        elif self.events < _FEW_EVENTS_FOR_A_TERM * kept.sum():
            yield (
                f"with fewer than {_FEW_EVENTS_FOR_A_TERM} events for each coefficient, the "
                "estimates tend to be too large and the intervals unreliable; use fewer terms"
            )
        if is_exact.any():
            yield (
                f"the robust variance is zero, and so not given, for: {named(is_exact)}; such a "
                "term may vary in one cluster only"
            )
        yield from cluster_warnings(self._clusters)
        p_value = hazards[-1]["p_value"]
        if p_value is not None and p_value < _DOUBTFUL_P_VALUE and not self.is_robust:
            yield (
                f"the hazards do not seem proportional (p = {p_value:.2g}), so a ratio is an "
                "average over time; see `proportional_hazards`, and consider strata()"
            )
        elif p_value is None and fit.newton.outcome == "converged" and kept.any():
            yield (
                "proportional hazards could not be tested for all terms: that needs events at "
                "several times, and for `log` none at time 0"
            )
