"""The `trees` job: settle what the policies allow, bin the features, boost, and report.

The modules with compiled loops are imported late, since Numba is slow to import.
"""

from typing import Any

import numpy as np
from scipy import special

from plait import Task, algorithm
from plait.algorithms.common.reporting import refuse_rows
from plait.algorithms.trees.params import TreesParams
from plait.arrays import Floats
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix
from plait.predict import Model, Outputs, Rows, class_names

GUARDED_BINS = 32
_MAX_CLASSES = 256
_MAX_LABEL = 1e30


def predict_rows(model: Model, rows: Rows) -> Outputs:
    """Each row's value, or its class with the probabilities. `scores` are the margins."""
    from plait.algorithms.trees.forest import margins_of

    saved = model.result
    margins = margins_of(rows.x, saved["base_margin"], saved["trees"])
    return _outputs(saved["loss"], margins, model.classes)


def _outputs(loss: str, margins: Floats, classes: list[Any] | None) -> Outputs:
    scores = margins if loss == "softmax" else margins[:, 0]
    if not classes:
        return {"predictions": np.exp(scores) if loss == "poisson" else scores, "scores": scores}
    if loss == "softmax":
        shares = special.softmax(scores, axis=1)
    else:
        shares = special.expit(np.column_stack([-scores, scores]))
    chosen = np.array(classes, object)[shares.argmax(axis=1)]
    return {"predictions": chosen, "probabilities": shares, "scores": scores}


@algorithm("trees", params=TreesParams, predict=predict_rows, secure=True)
def trees(task: Task, params: TreesParams) -> dict[str, Any]:
    """Fit gradient-boosted trees, which are the same however the rows are split over the sites."""
    from plait.algorithms.trees.binning import read_binned
    from plait.algorithms.trees.boosting import Booster
    from plait.algorithms.trees.report import report

    if task.data.axis != "rows":
        raise InputError("`trees` needs a dataset that is split by rows")
    reader = task.data.where(params.where).features(
        params.features,
        label=params.label,
        classes=params.loss in ("logistic", "softmax"),
        weights=params.weights,
        categorical=params.categorical,
    )
    design = reader.rows
    _check_label(task, params, design)
    [params] = _within_limits(task, [params])
    [data] = read_binned(task, reader, [params]).values()
    booster = Booster(task, params, design, data.binned, np.ones(design.local.shape[0], bool))
    task.state(booster=booster)
    for _ in task.steps():
        if booster.advance():
            break
    return report(task, params, design, data, booster) if task.rank == 0 else {}


def _within_limits(task: Task, candidates: list[TreesParams]) -> list[TreesParams]:
    """Fine histograms have many cells with one row, so some sites allow only coarse ones."""
    table = task.data
    if not table.is_pooled:
        table.disclose(
            "unless sums are secure and every site has `counts: pooled`, the histograms of `trees`"
        )
    if table.limits.row_level:
        return candidates
    fewest, limited = table.fewest_rows(), []
    for params in candidates:
        update = {"bins": min(params.bins, GUARDED_BINS), "min_leaf": max(params.min_leaf, fewest)}
        for name in sorted(params.model_fields_set & update.keys()):
            if update[name] != getattr(params, name):
                table.warn(f"`{name}` is {update[name]}, the limit under the sites' policies")
        limited.append(params.model_copy(update=update))
    return limited


def _check_label(task: Task, params: TreesParams, design: DesignMatrix) -> None:
    label, loss = design.encoding.label, params.loss
    assert label is not None
    assert design.label is not None
    if loss in ("squared", "poisson"):
        if label.levels is not None:
            raise InputError(f"the {loss} loss needs a number, and {label.name!r} is text")
        if loss == "poisson":
            refuse_rows(task, design, design.label < 0, "the poisson loss takes no negative label")
        _require_variation(task, design.label, label.name)
        return
    classes = len(class_names(label.levels or ()))
    if classes < 2:
        raise DataError(f"the label {label.name!r} is constant: it has one class in the rows used")
    if classes > (most := _MAX_CLASSES if loss == "softmax" else 2):
        raise InputError(
            f"the label {label.name!r} has {classes:,} classes, and the {loss} loss takes {most}; "
            "softmax is for several classes, and squared for a quantity"
        )


def _require_variation(task: Task, labels: Floats, name: str) -> None:
    with np.errstate(over="ignore"):
        total, count = task.data.sum([labels.sum(), len(labels)])
    mean = total / count
    if not abs(mean) < _MAX_LABEL:
        raise DataError(f"the label {name!r} is too large for 32-bit floats; rescale it")
    if not task.data.any(np.any(np.abs(labels - mean) > 1e-14 * abs(mean))):
        raise DataError(f"the label {name!r} is constant in the rows used")
