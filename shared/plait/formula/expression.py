"""Expressions over a row's columns, as `where`, `I()` and `offset` take them.

The text comes from an analyst and runs at a site, so it is never given to Python. It is parsed
into a tree of columns, constants and the operations listed here, and nothing else can be spelled.
Python's and R's spellings of an operator both work, with the precedence of `and`, `or` and `not`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from plait.formula.tokens import Token, Tokens
from plait.spec.strict import suggest

FUNCTIONS = {
    **dict.fromkeys(("I", "abs", "ceil", "exp", "floor", "sqrt", "sin", "cos", "is_missing"), 1),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 1),
    "pmin": 2,
    "pmax": 2,
    "ifelse": 3,
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_SYNONYMS = {
    "|": "or",
    "||": "or",
    "&": "and",
    "&&": "and",
    "!": "not",
    "%in%": "in",
    "^": "**",
    "%%": "%",
    "is.na": "is_missing",
    "ceiling": "ceil",
}
_BINDING = {
    "or": 1,
    "and": 2,
    "in": 4,
    "not": 4,
    "+": 5,
    "-": 5,
    "*": 6,
    "/": 6,
    "%": 6,
    "**": 8,
    **dict.fromkeys(COMPARISONS, 4),
}
_NOT, _SIGN = 3, 7
# R applies these before the listed operators on their left, and Python after them.
_NEEDS_BRACKETS_AFTER = {"%%": ("*", "/"), "%in%": ("*", "/", "+", "-", *COMPARISONS)}
_STEPS = (*COMPARISONS, "in", "%", "floor", "ceil")
_TRUTHS = {word: word[0] in "tT" for word in ("true", "True", "TRUE", "false", "False", "FALSE")}
_MAX_HEIGHT = 150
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


def parse_expression(source: str, what: str = "expression") -> Expression:
    tokens = Tokens(source, what)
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
    if isinstance(expression, Call) and expression.function in _STEPS:
        yield from names_in(expression)
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from rounding_matters_in(argument)


def read_expression(tokens: Tokens, above: int = 0) -> Expression:
    """Read as far as operators bind more tightly than `above`."""
    with tokens.nested():
        left = _read_signed(tokens)
        compared: Expression | None = None  # the middle of a chain such as 40 <= age < 65
        previous = ""
        while _BINDING.get(operator := _spelling(tokens.peek()), 0) > above:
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
            right = read_expression(tokens, _SIGN if operator == "**" else _BINDING[operator])
            if operator in COMPARISONS and compared is not None:
                left = _call(tokens, "and", left, _call(tokens, operator, compared, right))
            else:
                left = _call(tokens, operator, left, right)
            compared = right if operator in COMPARISONS else None
        return left


def read_operand(tokens: Tokens) -> Expression:
    """Read a column, a constant, a function's call or an expression in brackets."""
    token = tokens.peek()
    if tokens.accept("("):
        inner = read_expression(tokens)
        tokens.expect(")")
        return inner
    if token.kind == "quoted":
        return Name(tokens.take().text[1:-1].replace("``", "`"))
    if token.kind in ("number", "text") or token.text in _TRUTHS:
        return read_constant(tokens)
    if token.kind != "name" or token.text in _BINDING:
        raise tokens.unexpected("a column or a value")
    tokens.take()
    return _read_call(tokens, token) if tokens.accept("(") else Name(token.text)


def read_constant(tokens: Tokens) -> Constant:
    sign = tokens.accept("-", "+")
    token = tokens.peek()
    if token.kind == "number":
        return Constant(float((sign or "") + tokens.take().text))
    if token.kind == "text" and not sign:
        return Constant(tokens.take().text[1:-1])
    if token.text in _TRUTHS and not sign:
        return Constant(_TRUTHS[tokens.take().text])
    raise tokens.unexpected("a number or quoted text")


def _spelling(token: Token) -> str:
    return _SYNONYMS.get(token.text, token.text)


def _call(tokens: Tokens, function: str, *arguments: Expression) -> Call:
    height = 1 + max((a.height for a in arguments if isinstance(a, Call)), default=0)
    if height > _MAX_HEIGHT:
        raise tokens.error(f"it chains more than {_MAX_HEIGHT} operations")
    return Call(function, arguments, height)


def _read_signed(tokens: Tokens) -> Expression:
    if tokens.accept("not", "!"):
        return _call(tokens, "not", read_expression(tokens, _NOT))
    if sign := tokens.accept("-", "+"):
        operand = read_expression(tokens, _SIGN)
        return _call(tokens, "negative", operand) if sign == "-" else operand
    return read_operand(tokens)


def _read_call(tokens: Tokens, name: Token) -> Expression:
    function = _spelling(name).removeprefix("np.")
    if function not in FUNCTIONS:
        problem = f"the function {name.text[:40]!r} is not allowed; {suggest(function, FUNCTIONS)}"
        raise tokens.error(problem, name)
    arguments = [read_expression(tokens)]
    while tokens.accept(","):
        arguments.append(read_expression(tokens))
    tokens.expect(")")
    if len(arguments) != FUNCTIONS[function]:
        problem = f"{function}() takes {FUNCTIONS[function]} argument(s), not {len(arguments)}"
        raise tokens.error(problem, name)
    return arguments[0] if function == "I" else _call(tokens, function, *arguments)


def _read_membership(tokens: Tokens, left: Expression, negated: bool) -> Expression:
    if negated:
        tokens.expect("in")
    tokens.accept("c")
    bracket = tokens.accept("[", "(")
    if not bracket:
        raise tokens.unexpected("a list such as [1, 2]")
    members = [read_constant(tokens)]
    while tokens.accept(",") and tokens.peek().text not in ("]", ")"):
        members.append(read_constant(tokens))
    tokens.expect("]" if bracket == "[" else ")")
    test = _call(tokens, "in", left, *members)
    return _call(tokens, "not", test) if negated else test
