"""The `evaluate` job: each site applies the model to its own rows, and the scores are pooled."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

from plait import Task, algorithm
from plait.algorithms.common.reporting import account, refuse_rows
from plait.algorithms.evaluate.calibration import calibrate
from plait.algorithms.evaluate.scores import Scorer
from plait.arrays import Floats
from plait.errors import InputError
from plait.federation import DesignMatrix
from plait.fields import Params, Where
from plait.figures import calibration_plot
from plait.predict import Model, Outputs, Rows, apply, find_algorithm


class EvaluateParams(Params):
    model: str = Field(pattern=r"^[A-Za-z0-9]+$", description="The id of the job that fitted it.")
    weights: str | None = Field(None, description="A column or expression of row weights.")
    where: Where = None
    key: str | None = Field(None, description="A column that parts split by columns must share.")
    unknown: Literal["error", "ignore"] = Field(
        "error", description="What to do with a feature's level that the model has not seen."
    )
    calibration: int | None = Field(
        None, ge=1, le=100, description="A number of bands of risk, such as 10."
    )


class _SplitRows(Rows):
    """Rows of which this task holds only some columns."""

    def __init__(self, task: Task, design: DesignMatrix, offset: Floats | float) -> None:
        super().__init__(design.local, offset)
        self._table, self._mine = task.data, design.positions(1)

    @property
    def x(self) -> Any:
        raise InputError("this model needs whole rows, so a dataset that is split by rows")

    def times(self, coefficients: Floats) -> Floats:
        return self._table.sum(super().times(coefficients[self._mine]))


@algorithm("evaluate", params=EvaluateParams, secure=True)
def evaluate(task: Task, params: EvaluateParams) -> dict[str, Any]:
    """Score a fitted model on a dataset. The outputs for single rows stay at their sites."""

    def read(name: str) -> bytes:
        with task.input(name, params.model) as file:
            return file.read()

    table, model = task.data.where(params.where), Model(read)
    fitter, by_columns = find_algorithm(model.algorithm), table.axis == "columns"
    if not fitter.builtin:
        table.policy.check_algorithm(table.site, fitter.name, builtin=False)
    if by_columns:
        table.disclose("scoring a table that is split by columns")
    design = table.encode(
        model.encoding, weights=params.weights, key=params.key, unknown=params.unknown
    )
    offset, count = 0.0 if design.offset is None else design.offset, design.local.shape[0]
    rows = _SplitRows(task, design, offset) if by_columns else Rows(design.local, offset)
    outputs = apply(fitter, model, rows, count)
    for name, values in outputs.items():
        if values.dtype.kind == "f":
            is_bad = np.asarray(~np.isfinite(values).all(axis=tuple(range(1, values.ndim))))
            refuse_rows(task, design, is_bad, f"the model's {name} are not finite")

    weights = np.ones(count) if design.weights is None else design.weights
    # Split by columns, every rank has every row's outputs, and one of them is enough.
    scorer = Scorer(task, weights * (not by_columns or task.rank == 0))
    scores = _score(scorer, model, design, outputs)
    if params.calibration:
        scores["calibration"] = _calibrate(scorer, design, outputs, params.calibration)
    return {"algorithm": model.algorithm, **scores, **account(task, design, [])}


def _calibrate(
    scorer: Scorer, design: DesignMatrix, outputs: Outputs, bands: int
) -> dict[str, Any]:
    task, probabilities = scorer.task, outputs.get("probabilities")
    if design.label is None or probabilities is None or probabilities.shape[1:] != (2,):
        raise InputError("`calibration` needs a model that gives the probabilities of two classes")
    predicted = np.clip(probabilities[:, 1].astype(np.float64), 0, 1)
    found = calibrate(task.data, predicted, design.label, scorer.weights, bands)
    if task.rank == 0:
        known = [name for name in ("intercept", "slope") if np.isfinite(found[name])]
        notes = [f"{name.capitalize()} {found[name]:z.2f}" for name in known]
        with task.artifact("calibration.svg") as sink:
            sink.write(calibration_plot(found["bands"], notes=notes))
    return found


def _score(scorer: Scorer, model: Model, design: DesignMatrix, outputs: Outputs) -> dict[str, Any]:
    task, labels, classes = scorer.task, design.label, model.classes
    if labels is None:
        if "distances" in outputs:
            return {"inertia": scorer.total(outputs["distances"] ** 2)}
        if "residuals" in outputs:
            return {"reconstruction_error": scorer.means(outputs["residuals"] ** 2)[0]}
    elif classes and outputs.keys() & {"probabilities", "scores"}:
        truth = labels[:, None] == np.arange(len(classes))
        return scorer.classification(outputs, truth.astype(np.float64))
    elif not classes and "probabilities" in outputs:
        refuse_rows(task, design, (labels < 0) | (labels > 1), "the label must be between 0 and 1")
        return scorer.classification(outputs, np.column_stack([1 - labels, labels]))
    elif classes and "predictions" in outputs:
        actual = np.array(classes, object)[labels.astype(np.intp)]
        is_right = outputs["predictions"].reshape(len(labels)) == actual
        return {"accuracy": scorer.means(is_right)[0]}
    elif "predictions" in outputs:
        return scorer.regression(outputs["predictions"].reshape(len(labels)), labels)
    raise InputError(
        f"no score suits {model.algorithm!r}: that takes a label in its encoding, and "
        "`predictions` or `probabilities` among its outputs"
    )
