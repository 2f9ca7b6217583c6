"""The strata of a Cox model, and whether any of them has rows in several parts.

If none has, the model is a sum of each part's own likelihood. Otherwise the tasks must add up their
sums at every event time. Most events are alone at their time, and those sums are then one row's.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from plait.algorithms.cox.kernels import Indices
from plait.errors import DataError, PolicyError
from plait.federation import DesignMatrix, FederatedTable, count_levels


class Strata(NamedTuple):
    """`codes` number each row's stratum: for all parts alike if `is_shared`, else for this one."""

    codes: Indices
    is_shared: bool


def find_strata(table: FederatedTable, design: DesignMatrix, has_site: bool) -> Strata:
    """Collective. `design.strata` has the columns other than the site."""
    columns, rows = list(design.strata), len(design.local)
    sites = [part.site for part in design.counts if part.used]
    if len(sites) == 1 or (has_site and len(set(sites)) == len(sites)):
        codes = np.zeros(rows, np.intp)
        for column in columns if rows else ():
            ranks = column.rank("dense").to_numpy().astype(np.intp) - 1
            codes = np.unique(codes * rows + ranks, return_inverse=True)[1]
        return Strata(codes, False)
    strata = Strata(np.zeros(rows, np.intp), True)
    if has_site:
        table.judge_per_site()
        columns.append(pl.repeat(table.site, rows, dtype=pl.String, eager=True))
    if columns:
        strata = _pooled_strata(table, columns)
    if strata.is_shared:
        try:
            table.disclose("a baseline hazard that several parts share")
        except PolicyError as error:
            way_out = "add strata(site) to the formula, to give each site its own"
            if len(set(sites)) < len(sites):
                way_out = "make each site's files one part, and have strata(site) in the formula"
            raise PolicyError(f"{error}; {way_out}") from None
    return strata


def _pooled_strata(table: FederatedTable, columns: list[pl.Series]) -> Strata:
    # With its length before it, no value can pass for the end of another.
    texts = [pl.lit(column.cast(pl.String)) for column in columns]
    pieces = [pl.format("{}:{}", text.str.len_chars(), text) for text in texts]
    labels = pl.select(pl.concat_str(pieces)).to_series()
    own = count_levels(labels)
    try:
        pooled = table.union({"strata": own})["strata"]
    except (PolicyError, DataError) as error:
        cause = str(error).partition(";")[0]
        way_out = "for many small strata, such as matched pairs, write strata(site, pair)"
        raise type(error)(f"{cause}; {way_out}") from None
    is_shared = table.any(any(count < pooled[label] for label, count in own.items()))
    codes = labels.cast(pl.Enum(list(pooled))).to_physical().to_numpy().astype(np.intp)
    return Strata(codes, bool(is_shared))
