"""Reads the features once, and bins them for each setting that the job will fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from plait import Task
from plait.algorithms.common.reporting import refuse_rows
from plait.algorithms.trees import kernels
from plait.algorithms.trees.binned import Binned, DenseBinned, Scale, SparseBinned
from plait.algorithms.trees.cuts import Cuts, Singles, agree_on_cuts, keys_of
from plait.algorithms.trees.growing import check_memory
from plait.algorithms.trees.params import MAX_BINS, TreesParams
from plait.errors import DataError
from plait.federation import Coded, Encoding, Feature, FeatureReader

_TOO_LARGE = "is beyond the range of 32-bit floats; rescale it"


class BinnedData(NamedTuple):
    binned: Binned
    encoding: Encoding


def read_binned(
    task: Task, reader: FeatureReader, candidates: Sequence[TreesParams]
) -> dict[tuple[int, int], BinnedData]:
    """Collective. The features under each (`bins`, `min_leaf`) that some candidate has."""
    deepest = {(p.bins, p.min_leaf): p for p in sorted(candidates, key=lambda p: p.depth)}
    binners = [_Binner(task, reader, params) for params in deepest.values()]
    if reader.sparse is not None:
        found = [binner.bin_sparse() for binner in binners]
    else:
        for batch in reader.batches(min(params.min_leaf for params in candidates)):
            singles = [_to_singles(task, reader, feature) for feature in batch]
            batch = [f._replace(values=v) for f, v in zip(batch, singles, strict=True)]
            keys = _sorted_keys([f.values for f in batch if f.coded.levels is None])
            for binner in binners:
                binner.add(batch, keys)
            del batch, singles, keys  # before the next batch is read
        found = [binner.finish() for binner in binners]
    return dict(zip(deepest, found, strict=True))


def _to_singles(task: Task, reader: FeatureReader, feature: Feature) -> Any:
    values = _narrowed(feature.values)
    refuse_rows(task, reader.rows, np.isinf(values), f"{feature.coded.name!r} {_TOO_LARGE}")
    return values


def _narrowed(values: Any) -> Singles:
    """The largest float32 counts as infinite, since it is the cut that sends every value left."""
    with np.errstate(over="ignore"):
        narrow: Singles = values.astype(np.float32)
    narrow[narrow == np.finfo(np.float32).max] = np.inf
    return narrow


def _sorted_keys(columns: Sequence[Any]) -> Any:
    counts = [len(column) - int(np.isnan(column).sum()) for column in columns]
    keys, begin = np.empty(sum(counts), np.int64), 0
    for at, (column, count) in enumerate(zip(columns, counts, strict=True)):
        keys[begin : begin + count] = keys_of(np.sort(column)[:count], at)
        begin += count
    return keys


class _Binner:
    """The bins under one setting. All ranks call its methods together."""

    def __init__(self, task: Task, reader: FeatureReader, params: TreesParams) -> None:
        self._task, self._reader, self._params = task, reader, params
        self._total, self._own = reader.rows.shape[0], reader.rows.local.shape[0]
        self._scales: list[Scale] = []
        self._coded: list[Coded] = []
        self._columns = np.empty((len(reader) * (reader.sparse is None), self._own), np.uint8)

    def add(self, batch: Sequence[Feature], keys: Any) -> None:
        """Bin some more dense features. `keys` are those of the numbers among them."""
        numbers = [at for at, feature in enumerate(batch) if feature.coded.levels is None]
        columns = [len(self._coded) + at for at in numbers]
        found = self._numbers(keys, np.zeros(len(numbers), np.int64), columns)[0] if numbers else {}
        for feature in batch:
            column, coded, bins = len(self._coded), feature.coded, self._columns[len(self._scales)]
            if coded.levels is not None:
                coded, scale = self._bin_levels(feature, column, bins)
            elif scale := found.get(column):
                assert scale.cuts is not None
                cuts = np.pad(scale.cuts, (0, MAX_BINS - len(scale.cuts)), constant_values=np.inf)
                kernels.to_bins(feature.values, cuts, scale.bins, bins)
            self._coded.append(coded)
            self._scales += [scale] if scale else []
        self._check_memory()

    def finish(self) -> BinnedData:
        self._require_a_feature()
        terms = tuple(((at, 0),) for at in range(len(self._coded)))
        update = {"variables": tuple(self._coded), "terms": terms}
        binned = DenseBinned(self._scales, self._columns[: len(self._scales)])
        return BinnedData(binned, self._reader.rows.encoding.model_copy(update=update))

    def bin_sparse(self) -> BinnedData:
        """Bin all the columns of a sparse file."""
        task, design, x = self._task, self._reader.rows, self._reader.sparse
        assert x is not None
        x = sparse.csr_array((_narrowed(x.data), x.indices, x.indptr), x.shape, copy=True)
        too_large = np.zeros(self._own, bool)
        too_large[x.indptr.searchsorted(np.flatnonzero(np.isinf(x.data)), "right") - 1] = True
        refuse_rows(task, design, too_large, f"a feature {_TOO_LARGE}")
        x.eliminate_zeros()
        stored = np.bincount(x.indices, minlength=x.shape[1])
        columns = np.flatnonzero(task.data.sum(stored) >= self._params.min_leaf)
        x = x[:, columns]
        keys = np.sort(keys_of(x.data, x.indices)[~np.isnan(x.data)])
        found, cuts = self._numbers(keys, self._own - stored[columns], columns.tolist())
        self._scales = list(found.values())
        self._require_a_feature()
        self._check_memory()

        features = columns.searchsorted(list(found))
        x, cut_keys = x[:, features], keys_of(cuts.values, cuts.features)
        firsts = cuts.features.searchsorted(features)

        def bins_of(values: Singles, at: Any) -> Any:
            values = np.where(np.isnan(values), np.float32(np.inf), values)
            above = cut_keys.searchsorted(keys_of(values, features[at]), side="right")
            return (above - firsts[at] + np.isinf(values)).astype(np.uint8)

        bins = sparse.csr_array((bins_of(x.data, x.indices), x.indices, x.indptr), x.shape)
        zero_bins = bins_of(np.zeros(len(features), np.float32), slice(None))
        return BinnedData(SparseBinned(self._scales, bins, zero_bins), design.encoding)

    def _numbers(self, keys: Any, zeros: Any, columns: list[int]) -> tuple[dict[int, Scale], Cuts]:
        """The scales of those `columns` that can be split."""
        bins, fewest = self._params.bins, self._params.min_leaf
        cuts = agree_on_cuts(self._task.data, keys, zeros, self._total, bins, fewest)
        each = np.split(cuts.values, cuts.features.searchsorted(np.arange(1, len(columns))))
        return {
            column: Scale(column, len(own) + 1, present < self._total, own)
            for column, own, present in zip(columns, each, cuts.present.tolist(), strict=False)
            if self._can_split(len(own) + 1, present)
        }, cuts

    def _bin_levels(self, feature: Feature, column: int, bins: Any) -> tuple[Coded, Scale | None]:
        """The commonest levels get a bin each, and the others count as missing."""
        counts, levels = np.array(feature.counts, np.int64), feature.coded.levels or ()
        order = np.argsort(-counts, kind="stable")[: min(self._params.bins, MAX_BINS - 1)]
        kept = np.sort(order[counts[order] >= self._params.min_leaf])
        has_rest = feature.coded.rest_is_missing or len(kept) < len(levels)
        update = {"levels": tuple(levels[at] for at in kept), "rest_is_missing": has_rest}
        codes = np.full(len(levels) + 1, len(kept), np.uint8)
        codes[kept] = np.arange(len(kept))
        bins[:] = codes[np.nan_to_num(feature.values, nan=-1).astype(np.intp)]
        present = int(counts[kept].sum())
        scale = Scale(column, len(kept), present < self._total)
        can_split = self._can_split(len(kept), present)
        return feature.coded.model_copy(update=update), scale if can_split else None

    def _can_split(self, bins: int, present: int) -> bool:
        return bins > 1 or min(present, self._total - present) >= self._params.min_leaf

    def _check_memory(self) -> None:
        check_memory(sum(scale.cells for scale in self._scales), self._total, self._params)

    def _require_a_feature(self) -> None:
        if not self._scales:
            raise DataError(
                "no usable feature: none divides the rows into two groups that each have "
                f"{self._params.min_leaf} row(s), which is `min_leaf`"
            )
