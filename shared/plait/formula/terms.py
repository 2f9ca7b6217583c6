"""Model formulas in R's notation, such as `y ~ age * C(cp, ref=1) + log(chol) - 1`.

A formula is a list of terms, and a term is a product of variables. A variable is a column or an
expression. Parsing needs no data, so a bad formula is refused before any site is asked.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from plait.errors import InputError
from plait.formula.expression import (
    Call,
    Expression,
    Name,
    Scanner,
    names_in,
    parse_expression,
    quote,
    read_constant,
    read_expression,
    read_operand,
)
from plait.formula.splines import Spline, read_spline

MAX_TERMS = 5_000
_FACTOR_FUNCTIONS = ("C", "factor", "as.factor", "lump")
_LUMP_MIN = 10


@dataclass(frozen=True)
class Variable:
    """A column or an expression in a formula, written as `source` and shown as `label`.

    Variables compare by `identity`, which uses the table's own names, so `Age` equals `age`. A
    factor's levels with fewer pooled rows than `lump_min` are merged. `is_derived` is set if it
    uses a column that the dataset or a part derives or recodes. For a `spline`, the expression is
    its first argument.
    """

    identity: Expression
    expression: Expression = field(compare=False)
    source: str = field(compare=False)
    label: str = field(compare=False)
    factor: bool = False
    reference: float | str | bool | None = None
    lump_min: int = 0
    is_derived: bool = field(default=False, compare=False)
    spline: Spline | None = None

    @property
    def is_computed(self) -> bool:
        return self.is_derived or not isinstance(self.expression, Name)

    @classmethod
    def column(cls, name: str, factor: bool = False) -> "Variable":
        return cls(Name(name), Name(name), quote(name), name, factor)

    @classmethod
    def parse(cls, source: str, what: str) -> "Variable":
        return _variable(parse_expression(source, what), source.strip(), str)


Term = tuple[Variable, ...]


@dataclass(frozen=True)
class Formula:
    response: Variable | None
    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Variable, ...] = ()


def parse_formula(
    source: str, columns: Sequence[str] = (), resolve: Callable[[str], str] = str
) -> Formula:
    """Parse `response ~ terms` or `~ terms`.

    A dot stands for those of `columns` that the response does not use. `resolve` gives the
    table's spelling of a name.
    """
    return _Parser(source, columns, resolve).formula()


def parse_feature(source: str, resolve: Callable[[str], str] = str) -> Variable | None:
    """An entry of a list of features, if it is a call of `lump`, `ns` or `rcs`."""
    if not source.lstrip().startswith(("lump(", "ns(", "rcs(")):
        return None
    parser = _Parser(source, (), resolve)
    variable = parser.factor() if parser.at_call("lump") else parser.spline()
    parser.tokens.expect("")
    return variable


def parse_factor(source: str, resolve: Callable[[str], str] = str) -> Variable | None:
    """A factor by itself, if `source` is a call such as `C(x, ref=2)` or `lump(x)`."""
    parser = _Parser(source, (), resolve)
    if not parser.at_call(*_FACTOR_FUNCTIONS):
        return None
    factor = parser.factor()
    parser.tokens.expect("")
    return factor


def full_codings(formula: Formula, factors: Collection[Variable]) -> list[tuple[bool, ...]]:
    """For each variable of each term, whether it is a factor that gets a column for every level.

    As in R, a factor drops its reference level if the term without that factor is already in the
    model, by itself or crossed with other factors. For a main effect, that term is the intercept.
    """
    earlier: dict[frozenset[Variable], list[frozenset[Variable]]] = {}  # keyed by their non-factors
    if formula.intercept:
        earlier[frozenset()] = [frozenset()]
    codings = {}
    for term in sorted(formula.terms, key=len):
        whole = frozenset(term)
        alike = earlier.setdefault(frozenset(v for v in term if v not in factors), [])
        codings[term] = tuple(
            v in factors and not any(whole - {v} <= other for other in alike) for v in term
        )
        alike.append(whole)
    return [codings[term] for term in formula.terms]


def _variable(expression: Expression, source: str, resolve: Callable[[str], str]) -> Variable:
    label = expression.name if isinstance(expression, Name) else source
    return Variable(_resolve_names(expression, resolve), expression, source, label)


def _resolve_names(expression: Expression, resolve: Callable[[str], str]) -> Expression:
    if isinstance(expression, Call):
        arguments = tuple(_resolve_names(argument, resolve) for argument in expression.arguments)
        return replace(expression, arguments=arguments)
    return Name(resolve(expression.name)) if isinstance(expression, Name) else expression


def _distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[Variable], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    _check_term_count(len(found))
    return list(found.values())


def _check_term_count(terms: int, most: int = MAX_TERMS) -> None:
    if terms > most:
        raise InputError(f"bad formula: it expands to more than {MAX_TERMS:,} terms")


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    _check_term_count(len(left) * len(right), 4 * MAX_TERMS)
    return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _crossed(left: list[Term], right: list[Term]) -> list[Term]:
    return sorted(_distinct([*left, *right, *_products(left, right)]), key=len)


class _Parser:
    """From the loosest operator to the tightest: `+` and `-`, `*` and `/`, `:`, `^`."""

    def __init__(self, source: str, columns: Sequence[str], resolve: Callable[[str], str]) -> None:
        self.tokens = Scanner(source, "formula")
        self.columns, self.resolve = columns, resolve
        self.intercept = True
        self.offsets: list[Variable] = []

    def formula(self) -> Formula:
        response = None if self.tokens.peek().text == "~" else self.response()
        self.tokens.expect("~")
        terms = self.sum(outermost=True)
        self.tokens.expect("")
        if response and any(v.identity == response.identity for term in terms for v in term):
            raise InputError(f"bad formula: the response {response.label!r} is also a predictor")
        return Formula(response, self.intercept, tuple(terms), tuple(self.offsets))

    def response(self) -> Variable:
        first = self.tokens.peek()
        if self.at_call(*_FACTOR_FUNCTIONS):
            response = self.factor()
        else:
            response = _variable(
                read_expression(self.tokens), self.tokens.since(first), self.resolve
            )
        used = set(names_in(response.identity))
        if not used:
            raise self.tokens.error("the response names no column", first)
        self.columns = [name for name in self.columns if name not in used]
        return response

    def sum(self, outermost: bool = False) -> list[Term]:
        terms: dict[frozenset[Variable], Term] = {}
        sign: str | None = self.tokens.accept("+", "-") or "+"
        while sign:
            if outermost and (digit := self.tokens.accept("0", "1")):
                self.intercept = (digit == "1") == (sign == "+")
            elif outermost and sign == "+" and self.at_call("offset"):
                self.offsets.append(self.argument())
                self.tokens.expect(")")
            else:
                for term in self.product():
                    if sign == "+":
                        terms.setdefault(frozenset(term), term)
                    else:
                        terms.pop(frozenset(term), None)
                _check_term_count(len(terms))
            sign = self.tokens.accept("+", "-")
        return list(terms.values())

    def product(self) -> list[Term]:
        terms = self.interaction()
        while operator := self.tokens.accept("*", "/"):
            right = self.interaction()
            if operator == "*":
                terms = _crossed(terms, right)
            else:
                outer = tuple(dict.fromkeys(v for term in terms for v in term))
                terms = _distinct([*terms, *_products([outer], right)])
        return terms

    def interaction(self) -> list[Term]:
        terms = self.power()
        while self.tokens.accept(":"):
            terms = _products(terms, self.power())
        return terms

    def power(self) -> list[Term]:
        dot = self.tokens.peek().text == "."
        base = terms = self.atom()
        if self.tokens.accept("^", "**"):
            if len(base) == 1 and not dot:
                # R would quietly take x^2 for x, which is never what was meant.
                raise self.tokens.error("^ crosses the terms of a sum; for a power write I(x^2)")
            if self.tokens.peek().text not in tuple("123456789"):
                raise self.tokens.unexpected("an order from 1 to 9")
            for _ in range(int(self.tokens.take().text) - 1):
                terms = _crossed(terms, base)
        return terms

    def atom(self) -> list[Term]:
        first = self.tokens.peek()
        if self.tokens.accept("("):
            with self.tokens.nested():
                terms = self.sum()
            if self.tokens.peek().text in ("<", "<=", ">", ">=", "==", "!="):
                raise self.tokens.error("a comparison goes inside I()")
            self.tokens.expect(")")
            return terms
        if self.tokens.accept("."):
            return [(Variable.column(name),) for name in self.columns]
        if self.at_call(*_FACTOR_FUNCTIONS):
            return [(self.factor(),)]
        if self.at_call("ns", "rcs"):
            return [(self.spline(),)]
        if self.at_call("offset"):
            raise self.tokens.error("offset() can only be added, as a term by itself")
        variable = _variable(read_operand(self.tokens), self.tokens.since(first), self.resolve)
        if not any(names_in(variable.expression)):
            problem = "a term must name a column; arithmetic goes in I(), and names in `backticks`"
            raise self.tokens.error(problem, first)
        return [(variable,)]

    def at_call(self, *functions: str) -> bool:
        return self.tokens.peek().text in functions and self.tokens.peek(1).text == "("

    def argument(self) -> Variable:
        """The first argument of the call at the cursor."""
        self.tokens.take()
        self.tokens.expect("(")
        first = self.tokens.peek()
        return _variable(read_expression(self.tokens), self.tokens.since(first), self.resolve)

    def spline(self) -> Variable:
        first = self.tokens.peek()
        variable = self.argument()
        if not any(names_in(variable.expression)):
            raise self.tokens.error("a spline must name a column", first)
        spline = read_spline(self.tokens, "ns" if first.text == "ns" else "rcs")
        self.tokens.expect(")")
        return replace(variable, label=self.tokens.since(first), spline=spline)

    def factor(self) -> Variable:
        """`C(x, ref=LEVEL)`, `lump(x, min=10, ref=LEVEL)`, or the second within the first."""
        is_lumped = self.at_call("lump")
        if not is_lumped and (self.tokens.peek(2).text, self.tokens.peek(3).text) == ("lump", "("):
            self.tokens.take()
            self.tokens.expect("(")
            found = self.factor()
        else:
            found = replace(self.argument(), factor=True, lump_min=_LUMP_MIN * is_lumped)
        while self.tokens.accept(","):
            option = self.tokens.accept("ref", "reference", *["min"] * is_lumped)
            if not option:
                raise self.tokens.unexpected("min=ROWS or " * is_lumped + "ref=LEVEL")
            self.tokens.expect("=")
            value = read_constant(self.tokens).value
            if option != "min":
                found = replace(found, reference=value)
            elif type(value) is float and value >= 1 and value.is_integer():
                found = replace(found, lump_min=int(value))
            else:
                raise self.tokens.error("`min` must be a whole number of rows, such as 10")
        self.tokens.expect(")")
        return found
