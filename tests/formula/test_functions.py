from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from plait.errors import InputError
from plait.formula import expression_type
from plait.formula.evaluate import evaluate
from plait.formula.expression import parse_expression

TYPES = {"a": "date", "b": "date", "x": "number", "y": "number", "s": "text"}


def values(source, **columns):
    given = {
        name: np.array(cells, float) if TYPES[name] == "number" else pl.Series(cells, dtype=str)
        for name, cells in columns.items()
    }
    expression_type(source, TYPES)
    found = evaluate(parse_expression(source), given, len(next(iter(given.values()))))
    return [None if value != value else value for value in found]


def test_functions_of_dates_agree_with_the_calendar():
    rng = np.random.default_rng(0)
    a, b = (
        [date(1930, 1, 1) + timedelta(int(n)) for n in rng.integers(0, 40_000, 300)] for _ in "ab"
    )
    columns = {"a": list(map(str, a)), "b": [f"{day} 23:30:00" for day in b]}
    assert values("days_between(a, b)", **columns) == [
        (y - x).days for x, y in zip(a, b, strict=True)
    ]
    assert values("year(b) * 100 + month(b)", **columns) == [100 * d.year + d.month for d in b]


@pytest.mark.parametrize(
    ("born", "day", "years"),
    [
        ("2000-03-15", "2018-03-14", 17),
        ("2000-03-15 18:00:00", "2018-03-15", 18),
        ("2000-02-29", "2018-02-28", 17),
        ("2000-02-29", "2018-03-01", 18),
        ("2018-03-15", "2016-03-16", -1),
        (None, "2018-03-01", None),
    ],
)
def test_years_are_completed_years(born, day, years):
    assert values("years_between(a, b)", a=[born], b=[day]) == [years]


def test_cut_agrees_with_pandas():
    x = [-3, 18.5, 24.99, 25, 1e9, None]
    bins = pd.cut(pd.Series(x), [-np.inf, 18.5, 25, np.inf], right=False).cat.codes
    names = ["[-inf, 18.5)", "[18.5, 25)", "[25, inf)", None]
    assert values("cut(x, [18.5, 25])", x=x) == [names[code] for code in bins]


def test_functions_of_text_and_gaps():
    s = ["E11.9", "É10", None]
    assert values("lower(s)", s=s) == ["e11.9", "é10", None]
    assert values("starts_with(s, 'E11')", s=s) == [1, 0, None]
    assert values("coalesce(s, 'none')", s=s) == ["E11.9", "É10", "none"]
    assert values("coalesce(s, 'none')", s=[]) == []
    assert values("coalesce(s, 'none')", s=[None]) == ["none"]
    assert values("coalesce(x, y, 0)", x=[1, None, None], y=[5, 2, None]) == [1, 2, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("year(x)", "needs dates, not the number column 'x'"),
        ("year(lower(s))", "needs dates"),
        ("lower(x)", "needs text"),
        ("coalesce(x, s)", "cannot mix"),
        ("coalesce(x)", "takes 2"),
        ("starts_with(s, s)", "takes quoted text"),
        ("cut(x, [65, 40])", "rising numbers"),
        ("cut(x, ['a'])", "rising numbers"),
        ("cut(x, 3)", "a list"),
        ("cut(s, [1])", "needs numbers"),
    ],
)
def test_a_mistaken_call_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        expression_type(source, TYPES)
