"""Pooled scores from each part's outputs. Only sums and counts leave a site."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from plait import Task
from plait.algorithms.common.auc import area
from plait.arrays import Floats
from plait.predict import Outputs

_MAX_CURVES = 100
_WIDE_BOUNDS = 0.01


@dataclass(frozen=True)
class Scorer:
    """Its methods are collective. `weights` has an entry for each of this part's rows."""

    task: Task
    weights: Floats

    def total(self, values: Any) -> float:
        return float(self.task.data.sum(np.sum(self.weights * values)))

    def means(self, *columns: Any) -> list[float]:
        sums = [np.sum(self.weights * values) for values in (1, *columns)]
        weight, *totals = self.task.data.sum(sums).tolist()
        return [total / weight for total in totals]

    def regression(self, predictions: Floats, labels: Floats) -> dict[str, Any]:
        errors = predictions - labels
        squared, absolute, mean = self.means(errors**2, np.abs(errors), labels)
        drift, spread = self.means(labels - mean, (labels - mean) ** 2)
        variance = spread - drift**2
        if variance <= (4 * np.finfo(float).eps * mean) ** 2:
            self.task.data.warn("the response is constant here, so there is no `r_squared`")
            variance = np.nan
        return {"rmse": np.sqrt(squared), "mae": absolute, "r_squared": 1 - squared / variance}

    def classification(self, outputs: Outputs, truth: Floats) -> dict[str, Any]:
        """`truth` has each row's share in each class. A binomial response may be a fraction."""
        probabilities, margins = outputs.get("probabilities"), outputs.get("scores")
        is_binary = truth.shape[1] == 2
        # Large margins keep their order where the probabilities have all rounded to 1.
        if is_binary and margins is not None and margins.ndim == 1:
            ranking = np.column_stack([-margins, margins])
        else:
            ranking = outputs["scores"] if probabilities is None else probabilities
        ranking = ranking.astype(np.float64)
        losses = {"accuracy": truth[np.arange(len(truth)), ranking.argmax(axis=1)]}
        if probabilities is not None:
            logs = np.log(np.maximum(probabilities.astype(np.float64), np.finfo(float).eps))
            losses["log_loss"] = -np.sum(truth * logs, axis=1)
            misses = np.sum(probabilities**2, axis=1) - 2 * np.sum(truth * probabilities, axis=1)
            losses["brier"] = (1 + misses) / (2 if is_binary else 1)
            if is_binary:
                losses["rmse"] = (probabilities[:, 1] - truth[:, 1]) ** 2
        curves = self._auc(ranking, truth) if truth.shape[1] <= _MAX_CURVES else {}
        scores = dict(zip(losses, self.means(*losses.values()), strict=True))
        if "rmse" in scores:
            scores["rmse"] **= 0.5
        return scores | curves

    def _auc(self, ranking: Floats, truth: Floats) -> dict[str, Any]:
        """With more than two classes, the mean of each one's area against the rest."""
        table = self.task.data
        is_binary, is_whole = truth.shape[1] == 2, self.weights == np.round(self.weights)
        is_guarded, has_fractions = table.any([not table.policy.row_level, not is_whole.all()])
        areas = [
            area(table, ranking[:, c], self.weights * [1 - y, y], not is_guarded, is_binary)
            for c, y in enumerate(truth.T)
            if c or not is_binary
        ]
        estimate, low, high, variance = np.mean(areas, axis=0)
        if np.isnan(estimate):
            table.warn("some class has no rows here, so there is no `auc`")
        elif high - low > _WIDE_BOUNDS:
            table.warn(
                f"`auc` is approximate under the sites' policies: the exact value lies between "
                f"{np.floor(low * 1000) / 1000} and {np.ceil(high * 1000) / 1000}"
            )
        bounds = None if np.isnan(estimate) else [low, high]
        scores = {"auc": estimate, "auc_exact": bool(high - low < 1e-13), "auc_bounds": bounds}
        if not is_binary:
            return scores
        if has_fractions:
            table.warn(
                "some weights are not whole numbers: the intervals count a weight as that many "
                "rows, so they do not hold for sampling weights"
            )
        if high - low < 1e-13 and estimate in (0, 1):
            table.warn("the scores separate the classes perfectly, so there is no `auc_ci`")
            variance = np.nan
        interval = np.clip(estimate + ndtri([0.025, 0.975]) * np.sqrt(variance), 0, 1)
        return scores | {"auc_ci": interval if variance >= 0 else None}
