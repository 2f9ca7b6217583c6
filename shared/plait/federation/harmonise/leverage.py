"""The leverage check for derived columns that are summed one by one, outside any model.

A column that is huge for one row shows that row in its mean, and so do two columns that differ in
one row. Either gives the row a leverage of about 1.
"""

from collections.abc import Sequence

import numpy as np

from plait.arrays import Floats, Mask
from plait.federation.design.disclosure import MAX_LEVERAGE, leverages
from plait.federation.design.rows import RowSelection
from plait.federation.harmonise.columns import DerivedColumns
from plait.formula.terms import Variable

_MAX_PLAIN_COLUMNS = 50
_NUMERIC = ("number", "boolean")


def singling_out(
    selection: RowSelection, columns: DerivedColumns, names: Sequence[str], kept: Mask
) -> list[str]:
    """Collective. The derived columns that single out a row, alone or with those before them."""
    if not any(map(columns.is_derived, names)):
        return []
    numeric = [name for name, type in columns.types(names).items() if type in _NUMERIC]
    derived = {n: columns.expand(Variable.column(n)) for n in numeric if columns.is_derived(n)}
    inputs = columns.readings([used for name in derived for used in columns.inputs(name)])
    others = [name for name, reading in inputs.items() if reading.type in _NUMERIC]
    others += [name for name in numeric if name not in derived][:_MAX_PLAIN_COLUMNS]
    # A factor is another variable than the derived column of the same name.
    plain = [Variable.column(name, True) for name in others if not columns.is_computed(name)]
    selection.load([*derived.values(), *plain], [])
    gate, rows = selection.gate, int(kept.sum())
    if gate.limits.min_level_count <= 1:
        return []
    values = {v: _filled(np.asarray(own)[kept]) for v, own in selection.values.items()}

    def stand_out(variables: list[Variable], is_pooled: bool) -> Mask:
        given = [values[variable] for variable in dict.fromkeys(variables) if variable in values]
        found = leverages(np.empty((rows, 0)), [], given, None, gate if is_pooled else None)
        return ~(found <= MAX_LEVERAGE)

    def single_out(chosen: list[str]) -> bool:
        # Other parts' rows only lower a row's leverage, so mostly this part's own settle it.
        every = [*plain, *(derived[name] for name in chosen)]
        found = stand_out(every, False) if rows else np.zeros(0, bool)
        if not gate.is_pooled:
            return bool(found.any() and (found & ~stand_out(plain, False)).any())
        if not gate.any(found.any()):
            return False
        return bool(gate.any((stand_out(every, True) & ~stand_out(plain, True)).any()))

    if not derived or not single_out(list(derived)):
        return []
    harmless: list[str] = []
    for name in derived:
        if not single_out([*harmless, name]):
            harmless.append(name)
    return [name for name in derived if name not in harmless]


def _filled(values: Floats) -> Floats:
    """The mean stands in for a missing value, so that only a gap in one of two columns shows."""
    is_known = np.isfinite(values)
    return np.where(is_known, values, values[is_known].mean() if is_known.any() else 0.0)
