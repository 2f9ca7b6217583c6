"""The pooled levels of a matrix's factors, with rare ones merged where `lump` asks for that."""

from typing import Any

import numpy as np
import polars as pl

from plait.errors import InputError
from plait.federation.design.encoding import OTHER, bin_numbers
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.gate import Gate, Levels
from plait.federation.pooling.levels import count_levels
from plait.formula.terms import Variable


def pool_factors(
    selection: RowSelection, factors: list[Variable], edges: dict[Variable, tuple[float, ...]]
) -> tuple[dict[Variable, dict[Any, int]], set[Variable]]:
    """Collective. Each factor's pooled levels and counts, and the factors with an `other`."""
    gate = selection.gate
    columns = {v.label: column_of_levels(selection, v, edges.get(v)) for v in factors}
    if len({(v.label, v.identity, v.lump_min) for v in factors}) > len(columns):
        raise InputError("two different factors have the same name; respell one, as with I()")
    rows = {name: count_levels(column) for name, column in columns.items()}
    people = rows | {
        name: gate.people.by_level(column)
        for name, column in columns.items()
        if gate.people.codes is not None and len(column)
    }
    at_least = {v.label: v.lump_min for v in factors if v.lump_min}
    if at_least and not gate.is_pooled:
        _leave_out_rare_levels(gate, rows, people, list(at_least))
    pooled = gate.union(rows, people, at_least)
    plain = [v for v in factors if selection.kinds[v] == "text" and v.label not in at_least]
    if not selection.by_columns and len(set(selection.columns.sites)) > 1:
        names = [v.label for v in plain if not selection.is_site(v.label)]
        warn_of_unshared_levels(gate, selection.columns.sites, rows, {n: pooled[n] for n in names})
    lumped = _add_other(gate, {name: columns[name] for name in at_least}, pooled)
    return {v: pooled[v.label] for v in factors}, {v for v in factors if v.label in lumped}


def warn_of_unshared_levels(gate: Gate, sites: list[str], own: Levels, pooled: Levels) -> None:
    """Collective. A site whose levels no other has may write `Y` and `N` for `yes` and `no`."""
    if not (names := [name for name, levels in pooled.items() if len(levels) > 1]):
        return
    counts = np.array([own[name].get(level, 0) for name in names for level in pooled[name]])
    if len(set(sites)) < len(sites) and not gate.is_masked:  # Add up the parts of each site.
        counts = gate.sum(np.outer([site == gate.site for site in sites], counts))[gate.rank]
    ends = np.cumsum([len(pooled[name]) for name in names])
    told = [
        [
            bool(np.all((here == list(pooled[name].values())) | (here == 0))),
            min(int(np.count_nonzero(here)), 2),
        ]
        for name, here in zip(names, np.split(counts, ends), strict=False)
    ]
    parts = gate.reveal("whether other sites share this one's levels", told)
    for name, *answers in zip(names, *parts, strict=True):
        # A column that has another single level at each site merely names the site.
        is_site_name = all(is_apart and levels < 2 for is_apart, levels in answers if levels)
        apart = [site for site, (is_apart, n) in zip(sites, answers, strict=True) if is_apart and n]
        filled = {site for site, (_, levels) in zip(sites, answers, strict=True) if levels}
        if apart and len(filled) > 1 and not is_site_name:
            gate.warn(
                f"the levels of {name!r} at site {apart[-1]!r} occur at no other site; "
                "check that all sites code it alike"
            )


def column_of_levels(
    selection: RowSelection, variable: Variable, edges: tuple[float, ...] | None
) -> pl.Series:
    values = selection.values.get(variable, np.empty(0))
    if isinstance(values, pl.Series):
        return values
    values = values + 0.0 if edges is None else bin_numbers(values, edges)  # -0.0 becomes 0.0
    numbers = pl.Series(values, nan_to_null=True)
    return numbers.cast(pl.Boolean) if selection.kinds[variable] == "boolean" else numbers


def _leave_out_rare_levels(
    gate: Gate, rows: dict[str, dict[Any, int]], people: Levels, names: list[str]
) -> None:
    """Where a site is judged alone, a level that is rare there can be neither named nor counted."""
    before = [len(rows[name]) for name in names]
    for name in names:
        rows[name] = {
            v: n for v, n in rows[name].items() if gate.policy.allows_count(people[name][v])
        }
    is_short = gate.any(
        [len(rows[name]) < levels for name, levels in zip(names, before, strict=True)]
    )
    for name in np.array(names, object)[is_short]:
        gate.warn(
            f"lump({name}) could not count a level at a site where it is rare, so `other` may "
            "hold a level that has enough rows; secure sums with pooled counts would count it"
        )


def _add_other(
    gate: Gate, columns: dict[str, pl.Series], pooled: dict[str, dict[Any, int]]
) -> set[str]:
    """Add the level `other` to the columns that have rows in none of their pooled levels."""
    if not columns:
        return set()
    is_other = {
        name: (~column.is_in(list(pooled[name].keys() - {OTHER}))).fill_null(False).to_numpy()
        for name, column in columns.items()
    }
    gate.check_counts(
        {n: gate.people.count(rows) if len(rows) else 0 for n, rows in is_other.items()}
    )
    totals = gate.sum([rows.sum() for rows in is_other.values()]).tolist()
    for name, total in zip(columns, totals, strict=True):
        if total:
            is_text = all(isinstance(level, str) for level in pooled[name])
            pooled[name] = dict(
                (sorted if is_text else list)((pooled[name] | {OTHER: total}).items())
            )
    return {name for name, total in zip(columns, totals, strict=True) if total}
