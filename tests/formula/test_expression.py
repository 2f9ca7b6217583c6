import contextlib

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError
from plait.formula.evaluate import evaluate, type_of
from plait.formula.expression import SAVED, parse_expression
from plait.formula.terms import parse_formula

NA = np.nan
COLUMNS = {
    "x": np.array([1.0, 2.0, NA]),
    "a b": np.array([0.0, 5.0, 5.0]),
    "t": pl.Series(["u", None, "v"]),
}
TYPES = {"x": "number", "a b": "number", "t": "text"}


def value(source):
    expression = parse_expression(source)
    type_of(expression, TYPES)
    return evaluate(expression, COLUMNS, 3)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1 + x * 2 - 6 / 3 / 2", [2, 4, NA]),
        ("-x ^ 2", [-1, -4, NA]),
        ("2 ** x ** 2", [2, 16, NA]),
        ("x ^ -1 * 4", [4, 2, NA]),
        ("x ** 0", [1, 1, NA]),
        ("-`a b` % 3", [0, 1, 1]),
        ("2 * (x %% 2) + 3 %% x * 2", [2, 2, NA]),
        ("2 * x % 3", [2, 1, NA]),
        ("np.log(exp(x))", [1, 2, NA]),
        ("x > 1", [0, 1, NA]),
        ("x != 1", [0, 1, NA]),
        ("not x > 1", [1, 0, NA]),
        ("x > 1 or `a b` == 5", [0, 1, 1]),
        ("x > 1 | `a b` == 0", [1, 1, NA]),
        ("x > 0 and `a b` == 0", [1, 0, 0]),
        ("x > 0 & `a b` == 5", [0, 1, NA]),
        ("0 < x < 2", [1, 0, NA]),
        ("t == 'u'", [1, NA, 0]),
        ("'u' < t", [0, NA, 1]),
        ("t not in ['u', 'w']", [0, NA, 1]),
        ("x %in% c(2, -3)", [0, 1, NA]),
        ("!is.na(t)", [1, 0, 1]),
        ("ifelse(is_missing(x), 9, pmin(x, 1.5))", [1, 1.5, 9]),
    ],
)
def test_operators_bind_as_usual_and_missing_values_spread(source, expected):
    np.testing.assert_allclose(value(source), expected)


def test_a_saved_model_keeps_the_precedence_that_it_was_fitted_with():
    np.testing.assert_equal(evaluate(parse_expression("2 * x %% 3", SAVED), COLUMNS, 3), [2, 1, NA])


def test_a_choice_can_be_text():
    assert value("ifelse(x > 1, 'high', t)").to_list() == ["u", "high", None]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("__import__('os').system('true')", "'__import__' is not allowed"),
        ("x.__class__()", "not allowed"),
        ("lambda: 1", "expected the end"),
        ("x[0]", "expected the end"),
        ("lgo(x)", "did you mean 'log'"),
        ("log(x, 2)", "takes 1 argument"),
        ("x = 1", "compare with =="),
        ("a b > 1", "backticks"),
        ("t == 'u", "never closed"),
        ("x >", "character 4"),
        ("(" * 500 + "x" + ")" * 500, "nested"),
        ("x" + "+x" * 5000, "chains more than"),
        ("t > 1", "cannot mix the text column 't' with a number"),
        ("2 * x %% 3", "R and Python differ"),
        ("x + 1 %in% c(2)", "add brackets"),
        ("log(t)", "needs numbers"),
        ("x and t == 'u'", "needs a condition"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_expression_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        value(source)


WORDS = [
    "x",
    "t",
    "1",
    "'u'",
    "(",
    ")",
    "(",
    ")",
    "+",
    "-",
    "*",
    "^",
    ":",
    "~",
    ",",
    "==",
    "in",
    "[",
    "]",
    "not",
    "and",
    "log(",
    "ifelse(",
    "C(",
    ".",
    "`",
    "=",
    "ref",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join))
def test_any_text_is_understood_or_refused_cleanly(source):
    with contextlib.suppress(InputError, KeyError):
        assert len(value(source)) == 3
    with contextlib.suppress(InputError):
        assert parse_formula(f"y ~ {source}").response.label == "y"
