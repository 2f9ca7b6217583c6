"""Expressions over a row's columns, as `where`, `I()` and `offset` take them.

An analyst writes the text and a site evaluates it, so it is never run as Python. It is parsed into
a tree of columns, constants and the operations listed here. Python's and R's operators both work.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple

from plait.errors import InputError
from plait.spec.strict import suggest

MAX_LENGTH = 100_000
MAX_DEPTH = 40

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[^\W\d][\w.]*)
      | (?P<quoted>`(?:[^`]|``)+`)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>%in%|\*\*|==|!=|<=|>=|&&|\|\||%%|[-+*/%^<>=!&|~:,.()\[\]])
      | (?P<stray>\S)""",
    re.VERBOSE,
)
FUNCTIONS = {
    **dict.fromkeys(("I", "abs", "ceil", "exp", "floor", "sqrt", "sin", "cos", "is_missing"), 1),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 1),
    "pmin": 2,
    "pmax": 2,
    "ifelse": 3,
    **dict.fromkeys(("year", "month", "lower"), 1),
    **dict.fromkeys(("days_between", "years_between", "starts_with", "coalesce", "cut"), 2),
}
"""How many arguments each takes. `coalesce` may have more."""
DATE_FUNCTIONS = ("days_between", "years_between", "year", "month")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_SYNONYMS = {"|": "or", "||": "or", "&": "and", "&&": "and", "!": "not", "%in%": "in"}
_SYNONYMS |= {"^": "**", "%%": "%", "is.na": "is_missing", "ceiling": "ceil"}
# A higher number binds more tightly.
_PRECEDENCE = {"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "/": 6, "%": 6, "**": 8}
_PRECEDENCE |= dict.fromkeys((*COMPARISONS, "in", "not"), 4)
_NOT, _SIGN = 3, 7
# R applies these before the listed operators on their left, and Python after them.
_NEEDS_BRACKETS_AFTER = {"%%": ("*", "/"), "%in%": ("*", "/", "+", "-", *COMPARISONS)}
_STEP_FUNCTIONS = (*COMPARISONS, "in", "%", "floor", "ceil", "cut")
_BOOLEANS = {word: word[0] in "tT" for word in ("true", "True", "TRUE", "false", "False", "FALSE")}
MAX_HEIGHT = 150
SAVED = "model"
"""The `what` of an expression in a saved model, which keeps the meaning that it was fitted with."""


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Constant:
    value: float | str | bool


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...]
    height: int


Expression = Name | Constant | Call


class Lexeme(NamedTuple):
    kind: str
    text: str
    start: int


def quote(name: str) -> str:
    """A column's name in backticks, so that it may hold any character."""
    return "`" + name.replace("`", "``") + "`"


class Scanner:
    """A cursor over `source`. `what` names the source in errors, such as "formula"."""

    def __init__(self, source: str, what: str) -> None:
        if len(source) > MAX_LENGTH:
            raise InputError(f"the {what} is longer than {MAX_LENGTH:,} characters")
        self._source, self.what = source, what
        self._tokens = [Lexeme(str(m.lastgroup), m[0], m.start()) for m in _TOKEN.finditer(source)]
        self._tokens.append(Lexeme("end", "", len(source)))
        self._at = self._depth = 0

    def peek(self, ahead: int = 0) -> Lexeme:
        return self._tokens[min(self._at + ahead, len(self._tokens) - 1)]

    def take(self) -> Lexeme:
        token = self.peek()
        self._at += 1
        return token

    def accept(self, *texts: str) -> str | None:
        """Take the next token if it is one of `texts`."""
        return self.take().text if self.peek().text in texts else None

    def expect(self, text: str) -> None:
        """Take `text`, which is empty for the end of the source."""
        if self.accept(text) is None:
            raise self.unexpected(repr(text) if text else "the end")

    def since(self, token: Lexeme) -> str:
        """The source from `token` up to the cursor."""
        return self._source[token.start : self.peek().start].strip()

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Limit how deep a parser may recurse."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"it is nested more than {MAX_DEPTH} deep")
        yield
        self._depth -= 1

    def unexpected(self, wanted: str) -> InputError:
        token = self.peek()
        found = "the end" if token.kind == "end" else repr(token.text[:40])
        hint = ""
        if token.kind == "stray" and token.text in "`'\"":
            hint = ", a quote that is never closed"
        elif token.text == "=":
            hint = "; compare with =="
        elif token.kind in ("name", "stray") and self._at and self.peek(-1).kind != "symbol":
            hint = "; put a name that has spaces or signs in `backticks`"
        return self.error(f"expected {wanted} but found {found}{hint}")

    def error(self, message: str, token: Lexeme | None = None) -> InputError:
        place = (token or self.peek()).start + 1
        return InputError(f"bad {self.what} at character {place}: {message}")


def parse_expression(source: str, what: str = "expression") -> Expression:
    tokens = Scanner(source, what)
    expression = read_expression(tokens)
    tokens.expect("")
    return expression


def names_in(expression: Expression) -> Iterator[str]:
    """The columns that an expression reads, with repeats."""
    if isinstance(expression, Name):
        yield expression.name
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from names_in(argument)


def rounding_matters_in(expression: Expression) -> Iterator[str]:
    """The columns in which a rounding error could change the value by a whole step."""
    if isinstance(expression, Call) and expression.function in _STEP_FUNCTIONS:
        yield from names_in(expression)
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from rounding_matters_in(argument)


def read_expression(tokens: Scanner, above: int = 0) -> Expression:
    """Read up to the first operator whose precedence is not higher than `above`."""
    with tokens.nested():
        left = _read_signed(tokens)
        compared: Expression | None = None  # the middle of a chain such as 40 <= age < 65
        previous = ""
        while _PRECEDENCE.get(operator := _operator_name(tokens.peek()), 0) > above:
            written = tokens.peek().text
            if previous in _NEEDS_BRACKETS_AFTER.get(written, ()) and tokens.what != SAVED:
                raise tokens.error(
                    f"R and Python differ on whether {previous} or {written} comes first; add "
                    f"brackets, as in (a {previous} b) {written} c or a {previous} (b {written} c)"
                )
            previous = tokens.take().text
            if operator in ("in", "not"):
                left, compared = _read_membership(tokens, left, negated=operator == "not"), None
                continue
            right = read_expression(tokens, _SIGN if operator == "**" else _PRECEDENCE[operator])
            if operator in COMPARISONS and compared is not None:
                left = _call(tokens, "and", left, _call(tokens, operator, compared, right))
            else:
                left = _call(tokens, operator, left, right)
            compared = right if operator in COMPARISONS else None
        return left


def read_operand(tokens: Scanner) -> Expression:
    """Read a column, a constant, a function's call or an expression in brackets."""
    token = tokens.peek()
    if tokens.accept("("):
        inner = read_expression(tokens)
        tokens.expect(")")
        return inner
    if token.kind == "quoted":
        return Name(tokens.take().text[1:-1].replace("``", "`"))
    if token.kind in ("number", "text") or token.text in _BOOLEANS:
        return read_constant(tokens)
    if token.kind != "name" or token.text in _PRECEDENCE:
        raise tokens.unexpected("a column or a value")
    tokens.take()
    return _read_call(tokens, token) if tokens.accept("(") else Name(token.text)


def read_constant(tokens: Scanner) -> Constant:
    sign = tokens.accept("-", "+")
    token = tokens.peek()
    if token.kind == "number":
        return Constant(float((sign or "") + tokens.take().text))
    if token.kind == "text" and not sign:
        return Constant(tokens.take().text[1:-1])
    if token.text in _BOOLEANS and not sign:
        return Constant(_BOOLEANS[tokens.take().text])
    raise tokens.unexpected("a number or quoted text")


def _operator_name(token: Lexeme) -> str:
    return _SYNONYMS.get(token.text, token.text)


def _call(tokens: Scanner, function: str, *arguments: Expression) -> Call:
    height = 1 + max((a.height for a in arguments if isinstance(a, Call)), default=0)
    if height > MAX_HEIGHT:
        raise tokens.error(f"it chains more than {MAX_HEIGHT} operations")
    return Call(function, arguments, height)


def _read_signed(tokens: Scanner) -> Expression:
    if tokens.accept("not", "!"):
        return _call(tokens, "not", read_expression(tokens, _NOT))
    if sign := tokens.accept("-", "+"):
        operand = read_expression(tokens, _SIGN)
        return _call(tokens, "negative", operand) if sign == "-" else operand
    return read_operand(tokens)


def _read_call(tokens: Scanner, name: Lexeme) -> Expression:
    function = _operator_name(name).removeprefix("np.")
    if function not in FUNCTIONS:
        problem = f"the function {name.text[:40]!r} is not allowed; {suggest(function, FUNCTIONS)}"
        raise tokens.error(problem, name)
    arguments = [read_expression(tokens)]
    if function == "cut":
        return _read_cut(tokens, name, arguments[0])
    while tokens.accept(","):
        arguments.append(read_expression(tokens))
    tokens.expect(")")
    if len(arguments) != FUNCTIONS[function] and not (function == "coalesce" and arguments[1:]):
        problem = f"{function}() takes {FUNCTIONS[function]} argument(s), not {len(arguments)}"
        raise tokens.error(problem, name)
    if function == "starts_with" and not isinstance(arguments[1], Constant):
        raise tokens.error("starts_with() takes quoted text, as in starts_with(icd, 'E11')", name)
    return arguments[0] if function == "I" else _call(tokens, function, *arguments)


def _read_cut(tokens: Scanner, name: Lexeme, values: Expression) -> Expression:
    tokens.expect(",")
    edges = read_list(tokens)
    tokens.expect(")")
    numbers = [edge.value for edge in edges if type(edge.value) is float and isfinite(edge.value)]
    if len(numbers) < len(edges) or numbers != sorted(set(numbers)):
        raise tokens.error("cut() takes rising numbers, as in cut(age, [40, 65])", name)
    return _call(tokens, "cut", values, *edges)


def _read_membership(tokens: Scanner, left: Expression, negated: bool) -> Expression:
    if negated:
        tokens.expect("in")
    test = _call(tokens, "in", left, *read_list(tokens))
    return _call(tokens, "not", test) if negated else test


def read_list(tokens: Scanner) -> list[Constant]:
    tokens.accept("c")
    bracket = tokens.accept("[", "(")
    if not bracket:
        raise tokens.unexpected("a list such as [1, 2]")
    members = [read_constant(tokens)]
    while tokens.accept(",") and tokens.peek().text not in ("]", ")"):
        members.append(read_constant(tokens))
    tokens.expect("]" if bracket == "[" else ")")
    return members
