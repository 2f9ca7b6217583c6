"""The fits that one job makes: of all rows, of a subgroup, and without a term or a fold."""

from itertools import compress
from typing import Any

import numpy as np

from plait import Task
from plait.algorithms.common.fold_scores import HeldOut
from plait.algorithms.common.information import confounded_columns
from plait.algorithms.common.wald import wald_terms
from plait.algorithms.glm.diagnostics import Diagnostics, pool_flags
from plait.algorithms.glm.families import FAMILIES, LINKS, Family, NegativeBinomial
from plait.algorithms.glm.fit import GlmFit, Likelihood
from plait.algorithms.glm.negative_binomial import NegativeBinomialFit
from plait.algorithms.glm.params import GlmParams
from plait.algorithms.glm.robust import robust_covariance
from plait.arrays import Floats, Mask
from plait.errors import DataError
from plait.federation import DesignMatrix, Subgroup
from plait.fields import listed

Summary = dict[str, Any]


class ReportedFit:
    """A fit that ends with its part of the result. For a subgroup, `whole` is that of all rows."""

    def __init__(
        self,
        task: Task,
        params: GlmParams,
        design: DesignMatrix,
        group: Subgroup | None = None,
        whole: Summary | None = None,
    ) -> None:
        self._task, self._params, self._design = task, params, design
        self._group, self._whole = group, whole
        self._clusters = (group or design).clusters
        rows = group.rows if group else slice(None)
        model = _likelihood(task, params, design, FAMILIES[params.family], rows, slice(None))
        fit = NegativeBinomialFit if params.family == "negative_binomial" else GlmFit
        self._solver: GlmFit | NegativeBinomialFit = fit(model, params.max_iter)
        self.state_dict = self._solver.state_dict
        self.load_state_dict = self._solver.load_state_dict

    @property
    def _fit(self) -> GlmFit:
        return self._solver if isinstance(self._solver, GlmFit) else self._solver.fit

    def advance(self) -> Summary | None:
        flags = self._solver.advance(lambda: pool_flags(self._params, self._fit))
        if flags is None:
            if not self._group and np.isfinite(self._fit.newton.deviance):
                self._task.report(deviance=self._fit.newton.deviance)
            return None
        if self._fit.newton.outcome == "no start":
            place = f"subgroup {self._design.by} = {self._group.name}: " if self._group else ""
            raise DataError(
                f"{place}no coefficients were found that give every row a possible mean under the "
                f"{self._params.chosen_link} link; try another link, or rescale very large numbers"
            )
        return self._summary(Diagnostics(self._params, self._fit, flags))

    def _summary(self, checks: Diagnostics) -> Summary:
        params, fit, names, df = self._params, self._fit, self._design.names, checks.df
        model, newton, warnings = fit.likelihood, fit.newton, list(checks.warnings(names))
        dispersion = (fit.pearson / df if df else np.nan) if params.has_dispersion else 1.0
        covariance = dispersion * fit.covariance(fit.factor.inverse)
        if params.chosen_se != "model":
            covariance, doubts = robust_covariance(fit, params.chosen_se, self._clusters, names)
            warnings += doubts
        terms = self._terms(covariance, df, checks.is_exact)
        log_likelihood = model.family.log_likelihood(newton.deviance, model.rows, model.weight)
        log_likelihood += np.nan if checks.is_exact or params.is_quasi else model.constant
        theta = self._theta(warnings)
        earlier = 0 if isinstance(self._solver, GlmFit) else self._solver.earlier_iterations
        parameters = model.rows - df + params.has_dispersion + bool(theta)
        return {
            "terms": terms,
            "covariance": covariance,
            "aliased": list(compress(names, ~newton.kept)),
            "n": model.rows,
            **({"clusters": self._clusters.count} if self._clusters else {}),
            "df_resid": df,
            "df_null": model.rows - model.has_intercept,
            "dispersion": dispersion,
            **theta,
            "deviance": newton.deviance,
            "null_deviance": checks.null_deviance,
            "pearson_chi2": fit.pearson,
            **({"r_squared": checks.r_squared} if model.is_linear else {}),
            "log_likelihood": log_likelihood,
            "aic": 2 * (parameters - log_likelihood),
            "iterations": newton.iterations + earlier,
            "converged": newton.outcome == "converged",
            **(
                {}
                if self._group
                else {"least_deviance": np.nan if checks.is_exact else _least_deviance(fit)}
            ),
            "not_comparable": self._not_comparable(checks, warnings),
            "warnings": warnings,
        }

    def _terms(self, covariance: Floats, df: int, is_exact: bool) -> list[dict[str, Any]]:
        params, names, estimates = self._params, self._design.names, self._fit.estimates()
        df = self._clusters.count - 1 if self._clusters else df
        test_df, ratios = df if params.has_dispersion else None, params.has_ratios
        terms = wald_terms(names, estimates, covariance, params.conf_level, test_df, ratios)
        return (
            [term | {"statistic": None, "p_value": None} for term in terms] if is_exact else terms
        )

    def _theta(self, warnings: list[str]) -> dict[str, float]:
        solver = self._solver
        if isinstance(solver, GlmFit):
            return {}
        if np.isinf(solver.theta) and solver.fit.newton.outcome in ("converged", "separated"):
            warnings.append(
                "the counts vary no more than a Poisson model's, so theta is infinite and this is "
                "that model; use the family poisson or quasipoisson"
            )
        elif np.isinf(solver.theta):
            warnings.append("theta was not estimated, as the Poisson fit that starts it failed")
        return {"theta": solver.theta, "theta_std_error": solver.theta_error}

    def _not_comparable(self, checks: Diagnostics, warnings: list[str]) -> list[str]:
        """Collective. The terms whose numbers mean nothing, or not what they do for all rows."""
        fit, names = self._fit, self._design.names
        kept, center = fit.newton.kept, fit.likelihood.center
        is_left_out = fit.newton.unsettled(fit.last_step()) | checks.is_exact
        if self._whole and (aliased := ~kept & ~np.isin(names, self._whole["aliased"])).any():
            r = fit.likelihood.evaluate(None, use_qr=True)[1]
            if (changed := confounded_columns(r, kept, aliased, center)).any():
                warnings.append(
                    "these stand for the aliased terms too, and so are not compared with other "
                    f"subgroups': {listed(list(compress(names, changed)))}"
                )
            is_left_out |= changed
        return list(compress(names, is_left_out & kept))


class ReducedFit:
    """The fit of the same rows without some `columns`. It ends with its deviance and rank."""

    def __init__(
        self, task: Task, params: GlmParams, design: DesignMatrix, columns: Mask, whole: Summary
    ) -> None:
        theta = whole.get("theta", np.inf)
        family = NegativeBinomial(theta) if np.isfinite(theta) else FAMILIES[params.family]
        model = _likelihood(task, params, design, family, slice(None), ~columns)
        self._fit = GlmFit(model, params.max_iter)
        self.state_dict = self._fit.state_dict
        self.load_state_dict = self._fit.load_state_dict

    def advance(self) -> Summary | None:
        model, newton = self._fit.likelihood, self._fit.newton
        if not model.x.shape[1]:
            return {"deviance": model.null_deviance(), "rank": 0}
        if self._fit.advance(lambda: model.task.data.any([False])) is None:
            return None
        return {"deviance": _least_deviance(self._fit), "rank": int(newton.kept.sum())}


class FoldFit:
    """The fit without the rows `held_out`. It ends with its predictions for them."""

    def __init__(self, task: Task, params: GlmParams, design: DesignMatrix, held_out: Mask) -> None:
        self._task, self._params, self._design, self._rows = task, params, design, held_out
        model = _likelihood(task, params, design, FAMILIES[params.family], ~held_out, slice(None))
        fit = NegativeBinomialFit if params.family == "negative_binomial" else GlmFit
        self._solver: GlmFit | NegativeBinomialFit = fit(model, params.max_iter)
        self.state_dict = self._solver.state_dict
        self.load_state_dict = self._solver.load_state_dict

    def advance(self) -> HeldOut | None:
        if self._solver.advance(lambda: self._task.data.any([False])) is None:
            return None
        params, design, rows = self._params, self._design, self._rows
        fit = self._solver if isinstance(self._solver, GlmFit) else self._solver.fit
        assert design.label is not None
        scores = design.local[rows] @ np.nan_to_num(fit.estimates())
        scores += 0 if design.offset is None else design.offset[rows]
        scores += np.nan if fit.newton.outcome == "no start" else 0
        mean, rest, _ = LINKS[params.chosen_link].inverse(scores)
        warning = None if fit.newton.outcome == "converged" else "the fit did not converge"
        if aliased := list(compress(design.names, ~fit.newton.kept)):
            warning = warning or f"these terms were aliased, and counted as 0: {listed(aliased)}"
        if params.is_binomial:
            shares = np.column_stack([rest, mean])
            return HeldOut({"probabilities": shares, "scores": scores}, warning=warning)
        losses = {"deviance": FAMILIES[params.family].deviance(design.label[rows], mean, rest)}
        return HeldOut(
            {"predictions": mean}, {} if params.family == "gaussian" else losses, warning
        )


def _least_deviance(fit: GlmFit) -> float:
    """NaN unless it was reached. With separation the estimates have no limit, but it has."""
    return fit.newton.deviance if fit.newton.outcome in ("converged", "separated") else np.nan


def _likelihood(
    task: Task,
    params: GlmParams,
    design: DesignMatrix,
    family: Family,
    rows: Mask | slice,
    columns: Mask | slice,
) -> Likelihood:
    assert design.label is not None
    x, y = design.local[rows][:, columns], design.label[rows]
    weights = np.ones(len(y)) if design.weights is None else design.weights[rows]
    offset = np.broadcast_to(0.0, len(y)) if design.offset is None else design.offset[rows]
    link, intercept = LINKS[params.chosen_link], design.encoding.intercept
    return Likelihood(
        task, family, link, x, y, weights, offset, intercept, design.offset is not None
    )
