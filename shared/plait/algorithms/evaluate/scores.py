"""Pooled scores from each part's outputs. Only sums and counts leave a site."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.algorithms.common.fitted import Outputs
from plait.algorithms.evaluate.auc import Sample, area
from plait.arrays import Floats
from plait.task import Task

_MOST_CURVES = 100


@dataclass(frozen=True)
class Scorer:
    """Its methods are collective. `weights` has an entry for each of this part's rows."""

    task: Task
    weights: Floats

    def total(self, values: Any) -> float:
        return float(self.task.group.all_reduce(np.sum(self.weights * values)))

    def mean(self, values: Any) -> float:
        return self.total(values) / self.total(1)

    def regression(self, predictions: Floats, labels: Floats) -> dict[str, Any]:
        squared = self.mean((predictions - labels) ** 2)
        variance = self.mean((labels - self.mean(labels)) ** 2)
        return {
            "rmse": np.sqrt(squared),
            "mae": self.mean(np.abs(predictions - labels)),
            "r_squared": 1 - squared / (variance or np.nan),
        }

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
        scores = {"accuracy": self.mean(truth[np.arange(len(truth)), ranking.argmax(axis=1)])}
        if probabilities is not None:
            logs = np.log(np.maximum(probabilities.astype(np.float64), np.finfo(float).eps))
            scores["log_loss"] = self.mean(-np.sum(truth * logs, axis=1))
            if is_binary:
                scores["rmse"] = np.sqrt(self.mean((probabilities[:, 1] - truth[:, 1]) ** 2))
        if truth.shape[1] > _MOST_CURVES:
            return scores
        classes = [1] if is_binary else range(truth.shape[1])
        areas, exact = zip(*(self._area(ranking[:, c], truth[:, c]) for c in classes), strict=True)
        return scores | {"auc": np.mean(areas), "auc_exact": all(exact)}

    def _area(self, scores: Floats, shares: Floats) -> tuple[float, bool]:
        policy, group = self.task.data.policy, self.task.group
        samples = [Sample.of(scores, self.weights * share) for share in (1 - shares, shares)]
        if not policy.row_level:
            counts = [len(sample.scores) for sample in samples]
            policy.check_levels(self.task.data.site, "the label", counts)
            # Fine enough bins would show each row's score and class.
            run = max(policy.min_rows, policy.min_level_count, 2)
            samples = [sample.blurred(run) for sample in samples]
        found, is_exact = area(group, *samples)
        return found, all(group.all_gather(policy.row_level)) and is_exact
