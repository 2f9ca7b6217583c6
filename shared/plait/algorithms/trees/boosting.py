"""The boosting rounds. Every sum is of integers, so no total depends on how the rows are split.

Before it is added, each row's number is rounded to a multiple of a power of two that all ranks
share. That unit follows from the largest number of its kind, known to within a factor of 16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait import Task
from plait.algorithms.common.sampling import RowSampler
from plait.algorithms.trees import kernels
from plait.algorithms.trees.binned import Binned
from plait.algorithms.trees.growing import Grower, Tree
from plait.algorithms.trees.kernels import Array
from plait.algorithms.trees.losses import LOG_LOSS_EXPONENT, LOSSES
from plait.algorithms.trees.params import TreesParams
from plait.algorithms.trees.splits import Rules
from plait.arrays import Floats, Mask, strips
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix

_TRAINING, _VALIDATION, _UNUSED = range(3)
_BOUNDS = np.ldexp(1.0, np.arange(-200, 204, 4))
_MIN_GAIN = 1e-6


class Booster:
    """One model, fitted to the `chosen` rows of a design. All ranks use it together.

    `margins` are those of all the design's rows. They are not in the state, which leaves the site,
    and are worked out again from the trees.
    """

    def __init__(
        self,
        task: Task,
        params: TreesParams,
        design: DesignMatrix,
        binned: Binned,
        chosen: Mask,
        conclude: Callable[["Booster"], Any],
    ) -> None:
        assert design.label is not None
        self._task, self._params, self._design = task, params, design
        self._conclude = conclude
        self._labels, self._loss, self._features = design.label, LOSSES[params.loss], binned.scales
        self._sampler, total = RowSampler(task, design), design.shape[0]
        self._grower = Grower(task.data, binned, total, params)
        self._bits = 62 - total.bit_length()
        self._roles = self._choose_roles(chosen)

        weights = np.ones(len(chosen)) if design.weights is None else design.weights
        [self._weight_bound] = self._bounds(weights)
        self._weights = task.data.sum(self._own_sums(weights, self._weight_bound))
        self.base = self._loss.link(self._mean_label(weights))
        self.margins = np.repeat(self.base[:, None], len(chosen), axis=1)
        self._gradients, self._hessians = np.empty((2, *self.margins.shape), np.float32)
        self._losses, self._pairs = np.empty(len(chosen)), np.empty((len(chosen), 2), np.int64)
        self.trees: list[Tree] = []
        self.history: list[dict[str, Any]] = []

    @property
    def rounds(self) -> int:
        return len(self.trees) // len(self.base)

    def state_dict(self) -> dict[str, Any]:
        return {"trees": [list(tree) for tree in self.trees], "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        self._replace_trees([Tree(*map(np.array, arrays)) for arrays in state["trees"]])

    def advance(self) -> Any:
        """Take a step. Once the fit is over, give what `conclude` makes of it."""
        return self._conclude(self) if self._add_round() else None

    def _add_round(self) -> bool:
        """Score the model so far, and add a round unless it is finished. Gives whether it is.

        The scores travel with the next root's histogram.
        """
        params, grower = self._params, self._grower
        gradient_bound, hessian_bound, loss_bound = self._differentiate()
        losses = self._own_sums(self._losses, loss_bound)
        if self.rounds == params.rounds:
            return self._record(self._task.data.sum(losses), loss_bound)
        hessian_bits = min(self._bits, kernels.HESSIAN_BITS)
        units = gradient_bound / 2.0**self._bits, hessian_bound / 2.0**hessian_bits
        min_gain = _MIN_GAIN * min(1.0, gradient_bound**2 / hessian_bound)
        rules = Rules(*units, params.penalty * 1.0, self._loss.max_step, min_gain, params.min_leaf)
        is_used = self._roles == _TRAINING
        if params.subsample < 1:
            is_used &= self._sampler.by_row("subsample", self.rounds) < params.subsample
        for at, margins in enumerate(self.margins):
            rows, others = _positions(is_used), _positions(~is_used)
            scales = 1 / np.array(units)
            kernels.to_pairs(self._gradients[at], self._hessians[at], scales, self._pairs)
            totals = grower.sum_root(self._pairs, rows, losses[: 0 if at else None])
            if not at and self.trees and self._record(totals, loss_bound):
                return True
            self.trees.append(grower.grow(self._pairs, rows, self._sample(), rules, margins))
            grower.apply(self.trees[-1], others, margins)
        return False

    def _choose_roles(self, chosen: Mask) -> Array:
        table, params = self._task.data, self._params
        roles = np.where(chosen, _TRAINING, _UNUSED).astype(np.uint8)
        if share := params.held_out_share:
            roles[chosen & (self._sampler.by_person("validation") < share)] = _VALIDATION
            self._design.check_holdout("`validation`", roles == _TRAINING, roles == _VALIDATION)
        training, held_out, _ = table.sum(np.bincount(roles, minlength=3)).tolist()
        if share and not held_out:
            raise InputError("`validation` holds out no row; raise it")
        if training * params.subsample < 2 * params.min_leaf:
            raise InputError(
                f"a tree would have too few rows for two leaves of {params.min_leaf}; lower "
                "`min_leaf`, or leave more rows to it with `subsample`, `validation` or `folds`"
            )
        return roles

    def _mean_label(self, weights: Floats) -> Floats:
        """The training rows' mean label, or their share in each class."""
        table, labels, is_training = self._task.data, self._labels, self._roles == _TRAINING
        label = self._design.encoding.label
        assert label is not None
        if self._loss.has_classes:
            sums = np.zeros(len(label.levels or ()), np.int64)
            np.add.at(
                sums, labels[is_training].astype(np.intp), self._rounded(weights[is_training])
            )
            if not (sums := table.sum(sums)).all():
                raise DataError(
                    f"a class of the label {label.name!r} has no weight in the rows that are left "
                    "to train on; hold fewer out, or leave that class out with `where`"
                )
            return np.asarray(sums / sums.sum())
        [bound] = self._bounds(weights * labels)
        totals = table.sum(self._own_sums(weights * labels, bound))
        if self._params.loss == "poisson" and not totals[_TRAINING]:
            raise DataError(f"the label {label.name!r} is 0 in all rows that are left to train on")
        return self._means(totals, bound)[:1]

    def _rounded(self, weights: Floats) -> Array:
        return np.rint(weights * (2.0**self._bits / self._weight_bound)).astype(np.int64)

    def _bounds(self, *kinds: Array) -> list[float]:
        """For each kind of number, the least power of 16 that no part's exceeds."""
        peaks = np.array([max(kind.max(initial=0), -kind.min(initial=0)) for kind in kinds])
        exceeded = self._task.data.any(~(peaks[:, None] <= _BOUNDS)).sum(axis=1)
        if exceeded.max() == len(_BOUNDS):
            raise DataError("the fit overflowed; rescale the label or the weights")
        return list(_BOUNDS[exceeded].tolist())

    def _own_sums(self, values: Floats, bound: float) -> Array:
        """The rounded sums over the training rows, and over those for validation."""
        values, sums = np.require(values, float, ["C", "W"]), np.zeros(3, np.int64)
        kernels.rounded_sums(values, 2.0**self._bits / bound, self._roles, sums)
        return sums[:_UNUSED]

    def _means(self, totals: Array, bound: float) -> Floats:
        return np.asarray(totals / np.maximum(self._weights, 1) * (bound / self._weight_bound))

    @np.errstate(all="ignore")
    def _differentiate(self) -> list[float]:
        """Fill in the gradients, Hessians and losses, and give the bound of each."""
        kinds, weights = (self._gradients, self._hessians, self._losses), self._design.weights
        for strip in strips(len(self._labels), 16 * len(self.base)):
            found = self._loss.derivatives(self.margins[:, strip], self._labels[strip])
            for kind, values in zip(kinds, found, strict=True):
                kind[..., strip] = values if weights is None else values * weights[strip]
        if self._loss.has_classes:  # The bounds are known, which saves a round trip.
            return [self._weight_bound * factor for factor in (1, 1, 2**LOG_LOSS_EXPONENT)]
        return self._bounds(*kinds)

    def _sample(self) -> Array:
        """The features that the next tree may split."""
        count = len(self._features)
        order = self._sampler.generator("column_sample", len(self.trees)).permutation(count)
        return np.sort(order[: max(int(count * self._params.column_sample), 1)])

    def _record(self, totals: Array, bound: float) -> bool:
        """Add the losses to the history. If the fit is over, keep its best rounds and say so."""
        params, names = self._params, ("loss", "validation_loss")
        means = self._means(totals, bound)[: 2 if params.held_out_share else 1].tolist()
        self._task.report(**(losses := dict(zip(names, means, strict=False))))
        self.history.append({"round": self.rounds, **losses})
        is_over = self.rounds == params.rounds
        if params.early_stopping:
            best = min(self.history, key=lambda entry: entry["validation_loss"])["round"]
            if is_over := is_over or self.rounds - best >= params.early_stopping:
                self._replace_trees(self.trees[: best * len(self.base)])
        return is_over

    def _replace_trees(self, trees: list[Tree]) -> None:
        self.trees, self.margins[:] = trees, self.base[:, None]
        for at, tree in enumerate(trees):
            rows = np.arange(len(self._labels), dtype=np.uint32)
            self._grower.apply(tree, rows, self.margins[at % len(self.base)])


def _positions(flags: Mask) -> Array:
    if flags.all():
        return np.arange(len(flags), dtype=np.uint32)
    return np.flatnonzero(flags).astype(np.uint32)
