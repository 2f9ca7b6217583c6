import pytest

from plait.errors import InputError
from plait.formula.terms import parse_formula


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a*b*c", "1 a b c a:b a:c b:c a:b:c"),
        ("a:b + c", "1 a:b c"),
        ("(a + b):c", "1 a:c b:c"),
        ("(a + b + c)^2 - b:a", "1 a b c a:c b:c"),
        ("a/b", "1 a a:b"),
        ("a + a + b:a + a:b + a:a", "1 a b:a"),
        ("a - 1", "a"),
        ("0 + a", "a"),
        ("-1 + a + 1", "1 a"),
        (". - b", "1 a c"),
        ("log(a) + I(a^2) + I(a**2) + offset(b)", "1 log(a) I(a^2)"),
        ("`x-1` + Sepal.Length + C(größe, ref='x')", "1 x-1 Sepal.Length größe"),
    ],
)
def test_a_formula_expands_to_its_terms_in_the_order_written(source, expected):
    formula = parse_formula(f"y ~ {source}", ["a", "y", "b", "c"])
    terms = [":".join(variable.label for variable in term) for term in formula.terms]
    assert ["1"] * formula.intercept + terms == expected.split()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("y a", "expected '~'"),
        ("y ~", "found the end"),
        ("y ~ a +", "found the end"),
        ("y ~ a ~ b", "expected the end"),
        ("y ~ (a + b", r"expected '\)'"),
        ("y ~ a^2", r"write I\(x\^2\)"),
        ("y ~ 2*a", "must name a column"),
        ("y ~ (a > 1)", r"inside I\(\)"),
        ("y ~ y + a", "also a predictor"),
        ("y ~ C(a, Sum)", "ref=LEVEL"),
        ("y ~ a:offset(b)", "by itself"),
        ("y ~ eval('1')", "not allowed"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuvw"), "more than 5,000 terms"),
    ],
)
def test_a_bad_formula_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        parse_formula(source)
