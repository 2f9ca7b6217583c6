"""Checks of the rows before a fit. Each refusal or doubt says what to do."""

import numpy as np

from plait import Task
from plait.algorithms.common.reporting import refuse_rows
from plait.algorithms.mixed.params import MixedParams
from plait.algorithms.mixed.sample import Sample
from plait.arrays import Floats, Mask
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix


def check_response(task: Task, params: MixedParams, design: DesignMatrix) -> None:
    y, response = design.label, design.encoding.label
    assert y is not None
    assert response is not None
    if response.levels is not None and (params.family, len(response.levels)) != ("binomial", 2):
        raise InputError(
            f"the response {response.name!r} is a factor with {len(response.levels)} level(s); "
            "only the binomial family takes a factor, and it needs exactly two"
        )
    if not design.shape[1]:
        raise InputError("the formula leaves no term to estimate")
    must = f"the {params.family} response {response.name!r} must be"
    if params.family == "binomial":
        hint = f"write the event as a condition: I({response.source} == 2) if its code is 2"
        refuse_rows(task, design, (y < 0) | (y > 1), f"{must} between 0 and 1; {hint}")
    elif params.family == "poisson":
        refuse_rows(task, design, y < 0, f"{must} zero or more")


def check_sample(params: MixedParams, sample: Sample) -> list[str]:
    """Collective. Refuse rows that cannot show a variance between groups, and list any doubts."""
    y, weights, name, family = sample.y, sample.weights, sample.groups.name, params.family
    if sample.groups.count < 2:
        raise DataError(
            f"{name!r} has a single group in the rows used, so there is no variance between "
            "groups; name a column with several, or use `glm`"
        )
    is_binary = (y == 0) | (y == 1)
    counts = y * weights if family == "binomial" else y
    flags = [
        y != 0,
        y != 1,
        ~is_binary | (weights > 1),
        _is_fraction(counts),
        _is_fraction(weights),
    ]
    has_events, has_others, has_trials, *fractions = sample.table.any([f.any() for f in flags])
    is_one_trial = family == "binomial" and not has_trials
    if sample.groups.count == sample.rows and (family == "gaussian" or is_one_trial):
        raise DataError(
            f"each group of {name!r} has one row, so the groups' variance cannot be told from the "
            "rows' own; name the column that the repeated rows share, or use `glm`"
        )
    if family == "gaussian":
        return []
    if not has_events or (family == "binomial" and not has_others):
        what = "only events" if has_events else "no events"
        raise DataError(f"the rows used have {what}; check the response's coding, and `where`")
    if not any(fractions):
        return []
    return [
        f"some counts or weights are not whole numbers: a {family} model counts a weight as that "
        "many observations, so with sampling weights the variance and the errors are wrong; use "
        "`glm` with `cluster`"
    ]


def _is_fraction(values: Floats) -> Mask:
    """Allows for the digits that a file loses when it stores a proportion."""
    return np.abs(values - np.round(values)) > 1e-3 * np.minimum(np.abs(values), 1)
