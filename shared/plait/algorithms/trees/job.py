"""The `trees` job: settle what the policies allow, bin the features, boost, and report.

The modules with compiled loops are imported late, since Numba is slow to import.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from plait import Task, algorithm
from plait.algorithms.common.cross_validation import Learner, fit_best
from plait.algorithms.common.fold_scores import HeldOut
from plait.algorithms.common.reporting import refuse_rows
from plait.algorithms.common.series import Start
from plait.algorithms.trees.losses import LOSSES
from plait.algorithms.trees.params import TreesParams
from plait.arrays import Floats, Mask
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix
from plait.predict import Model, Outputs, Rows, class_names

if TYPE_CHECKING:
    from plait.algorithms.trees.boosting import Booster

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
    task.group.save_round_trips()
    limited = _limiter(task, params, design)
    binned = read_binned(task, reader, list(map(limited, params.candidates())))

    def start(candidate: TreesParams, chosen: Mask, conclude: Callable[[Booster], Any]) -> Booster:
        data = binned[candidate.bins, candidate.min_leaf]
        for other in (each for each in binned.values() if each is not data):
            other.binned.release()
        return Booster(task, candidate, design, data.binned, chosen, conclude)

    def without(candidate: TreesParams, held_out: Mask) -> Booster:
        return start(limited(candidate), ~held_out, partial(_held_out, params, design, held_out))

    def whole(candidate: TreesParams) -> list[Start]:
        rows = np.ones(design.local.shape[0], bool)
        return [lambda _: start(limited(candidate), rows, lambda booster: booster)]

    learner = Learner[TreesParams](lambda _: design, lambda _: 0, without, whole)
    best, [booster], chosen = fit_best(task, params, learner)
    if task.rank != 0:
        return {}
    best = limited(best)
    return report(task, best, design, binned[best.bins, best.min_leaf], booster) | chosen


def _held_out(params: TreesParams, design: DesignMatrix, rows: Mask, booster: "Booster") -> HeldOut:
    assert design.label is not None
    assert design.encoding.label is not None
    margins, classes = booster.margins[:, rows], list(design.encoding.label.levels or ())
    outputs = _outputs(params.loss, margins.T, classes)
    if params.loss != "poisson":
        return HeldOut(outputs)
    return HeldOut(
        outputs, {"deviance": LOSSES["poisson"].derivatives(margins, design.label[rows])[2]}
    )


def _limiter(
    task: Task, params: TreesParams, design: DesignMatrix
) -> Callable[[TreesParams], TreesParams]:
    """Refuse a job whose histograms the policies forbid, or give a function that keeps to them.

    Fine histograms have many cells with one row, so some sites allow only coarse, pooled ones.
    """
    table = task.data
    if not table.is_pooled:
        table.disclose(
            "unless sums are secure and every site has `counts: pooled`, the histograms of `trees`"
        )
    if table.limits.row_level:
        return lambda candidate: candidate
    if params.folds == "site":
        left = len({part.site for part in design.counts if part.used and not part.is_small}) - 1
        if left < table.limits.min_sites:
            table.disclose(
                f"with a site held out, histograms of fewer than {table.limits.min_sites} sites"
            )
        if table.policy.require_secure:
            table.disclose("under `require_secure`, histograms with and without a site")
    fewest = table.fewest_rows()

    def limited(candidate: TreesParams) -> TreesParams:
        bins, min_leaf = min(candidate.bins, GUARDED_BINS), max(candidate.min_leaf, fewest)
        update = {"bins": bins, "min_leaf": min_leaf}
        for name in sorted(candidate.model_fields_set & update.keys()):
            if update[name] != getattr(candidate, name):
                table.warn(f"`{name}` is {update[name]}, the limit under the sites' policies")
        return candidate.model_copy(update=update)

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
