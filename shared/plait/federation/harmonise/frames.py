"""A part's rows as a frame, with the columns that the dataset derives."""

from collections.abc import Callable, Sequence

import polars as pl

from plait.arrays import Mask
from plait.federation.design.rows import RowSelection
from plait.federation.harmonise.columns import DerivedColumns
from plait.formula.terms import Variable


def read_frame(
    select: Callable[[], RowSelection], columns: DerivedColumns, names: Sequence[str], kept: Mask
) -> pl.DataFrame:
    """Collective. All rows of the columns that this rank holds. Only the `kept` must be defined."""
    derived = [name for name in names if name in columns.derivations]
    frame = columns.frame([name for name in names if name not in derived])
    if not derived:
        return frame
    # As factors, they are computed from numbers without the rounding errors of 32-bit floats.
    variables = {name: columns.expand(Variable.column(name, factor=True)) for name in derived}
    selection, loaded = select(), frame.to_dict()
    selection.load(variables.values(), [])
    for name, variable in variables.items():
        if variable in selection.values:
            loaded[name] = pl.Series(name, selection.defined(variable, kept), nan_to_null=True)
    return pl.DataFrame({name: loaded[name] for name in names if name in loaded})


def presence(columns: DerivedColumns, frame: pl.DataFrame) -> dict[str, Mask]:
    """The rows of a frame that have a value, for each of the file's columns behind it."""
    return {
        real: column.is_not_null().to_numpy()
        for column in frame
        for name in columns.inputs(column.name)
        for real in columns.for_ledger(name, column.name * (column.name in columns.derivations))
    }
