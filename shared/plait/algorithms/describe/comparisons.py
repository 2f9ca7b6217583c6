"""How a column differs between groups: a standardised mean difference and a test.

Apart from the rank test, these follow from figures that the result shows. Where one of those is
withheld there is no comparison, since the missing figure could be worked back from it.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, fdtrc, gammaln, softmax

from plait.algorithms.common.ranks import bounded_ranks
from plait.arrays import Floats
from plait.federation import FederatedTable

Figures = Mapping[str, Any]

MAX_COMPARED = 100  # groups, or levels of a column
_MIN_EXPECTED = 5
_MAX_EXACT_RANKS = 1_000_000


def compare(groups: Sequence[Figures]) -> dict[str, Any]:
    """From one column's figures in each group. `note` says why something is missing or doubtful."""
    found: dict[str, Any] = {"smd": None, "p_value": None, "test": None, "note": None}
    groups = [figures for figures in groups if figures["count"] != 0]
    if not all(map(is_complete, groups)):
        return found | {"note": "some of its figures are withheld"}
    if len(groups) < 2:
        return found | {"note": "fewer than two groups have values"}
    with np.errstate(all="ignore"):
        return found | (_compare_means if "mean" in groups[0] else _compare_levels)(groups)


def is_complete(figures: Figures) -> bool:
    """Whether the mean, or else the count of every level, is shown."""
    if "mean" in figures:
        return figures["mean"] is not None
    counts = list((figures["levels"] or {}).values())
    return None not in counts and sum(counts) == figures["count"]


def _compare_means(groups: Sequence[Figures]) -> dict[str, Any]:
    """Welch's analysis of variance, which for two groups is his t-test."""
    n, means, spreads = (np.array([g[name] for g in groups]) for name in ("count", "mean", "std"))
    one, other = np.triu_indices(k := len(groups), 1)
    smd = np.mean(abs(means[one] - means[other]) / np.hypot(spreads[one], spreads[other])) * 2**0.5
    errors = spreads**2 / n
    if k == 2:
        statistic = np.diff(means)[0] ** 2 / errors.sum()
        df = errors.sum() ** 2 / np.sum(errors**2 / (n - 1))
    else:
        shares = 1 / errors / np.sum(1 / errors)
        imbalance = np.sum((1 - shares) ** 2 / (n - 1)) / (k * k - 1)
        between = np.sum((means - shares @ means) ** 2 / errors) / (k - 1)
        statistic, df = between / (1 + 2 * (k - 2) * imbalance), 1 / (3 * imbalance)
    if not np.isfinite([statistic, df]).all():
        return {"smd": _finite(smd), "note": "it does not vary within some group"}
    return {"smd": _finite(smd), "p_value": float(fdtrc(k - 1, df, statistic)), "test": "welch"}


def _compare_levels(groups: Sequence[Figures]) -> dict[str, Any]:
    levels = list(dict.fromkeys(level for g in groups for level, n in g["levels"].items() if n))
    if not 2 <= len(levels) <= MAX_COMPARED:
        return {"note": f"it has {'one level' if len(levels) < 2 else 'too many levels'}"}
    counts = np.array([[g["levels"].get(level, 0) for level in levels] for g in groups], float)
    shares = counts / counts.sum(axis=1, keepdims=True)
    smd = _finite(np.mean([_distance(*pair) for pair in combinations(shares, 2)]))
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    df, is_sparse = (len(groups) - 1) * (len(levels) - 1), expected.min() < _MIN_EXPECTED
    if df == 1 and is_sparse:
        return {"smd": smd, "p_value": _fisher(counts), "test": "fisher"}
    gaps = np.maximum(abs(counts - expected) - 0.5 * (df == 1), 0)
    p_value = float(chdtrc(df, np.sum(gaps**2 / expected)))
    note = f"an expected count is under {_MIN_EXPECTED}, so the test is rough; merge rare levels"
    doubt = {"note": note} if is_sparse else {}
    return {"smd": smd, "p_value": p_value, "test": "chi_square", **doubt}


def _distance(one: Floats, other: Floats) -> float:
    """Yang and Dalton's difference: the Mahalanobis distance between two groups' shares."""
    if not (one * other).any():
        return np.inf
    is_held = one + other > 0
    one, other = one[is_held][1:], other[is_held][1:]
    covariance = (np.diag(one + other) - np.outer(one, one) - np.outer(other, other)) / 2
    return float(np.sqrt((one - other) @ np.linalg.solve(covariance, one - other)))


def _fisher(counts: Floats) -> float:
    """The chance of a 2 x 2 table with these totals that is no more likely than this one."""
    (top, bottom), left = counts.sum(axis=1), counts[:, 0].sum()
    corner = np.arange(max(left - bottom, 0), min(top, left) + 1)
    cells = np.array([corner, top - corner, left - corner, bottom - left + corner])
    chances = softmax(-gammaln(cells + 1).sum(axis=0))
    return min(float(chances[chances <= chances[corner == counts[0, 0]] * (1 + 1e-7)].sum()), 1.0)


def rank_test(table: FederatedTable, groups: Sequence[Floats], count: int) -> dict[str, Any]:
    """Collective. The Kruskal-Wallis test, from this part's values in each group, of `count`."""
    values = np.concatenate(groups)
    order = np.argsort(values, kind="stable")
    labels = np.repeat(np.arange(len(groups)), [len(own) for own in groups])[order]
    is_exact = not table.any(not table.policy.row_level) and count <= _MAX_EXACT_RANKS
    if is_exact:
        ranks = _exact_ranks(table, values[order])
    else:
        ranks = bounded_ranks(table, "a column", values[order], np.ones(len(values)))[0]
    ranks = ranks - count / 2
    own = [np.bincount(labels, weights, len(groups)) for weights in (None, ranks)]
    sums = table.sum(np.append(own, ranks @ ranks))
    sizes, totals = sums[:-1].reshape(2, -1)
    drift = totals.sum() ** 2 / count
    if not sums[-1] - drift > 1e-9 * count:
        return {"p_value": None, "test": None, "note": "it does not vary"}
    statistic = (count - 1) * max(np.sum(totals**2 / sizes) - drift, 0) / (sums[-1] - drift)
    test = "kruskal_wallis" if is_exact else "kruskal_wallis_binned"
    return {"p_value": float(chdtrc(len(groups) - 1, statistic)), "test": test, "note": None}


def _exact_ranks(table: FederatedTable, values: Floats) -> NDArray[np.float64]:
    parts = table.reveal("a column's sorted values, for a rank test", values, row_level=True)
    below = [part.searchsorted(values, side) for part in parts for side in ("left", "right")]
    return np.asarray(np.sum(below, axis=0) / 2)


def _finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
