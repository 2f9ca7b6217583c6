"""The parameters of `cox`, and its formula: `Surv(time, event) ~ x + strata(site)`."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, field_validator

from plait.fields import By, ColumnOrExpression, Params, Where
from plait.formula import Scanner, parse_formula, read_expression

_HINTS = {
    "cluster": "give the column of clusters as the parameter `cluster`",
    "tt": "for an effect that changes with time, split the rows and use Surv(start, stop, event)",
}


@dataclass(frozen=True)
class CoxFormula:
    """The arguments of `Surv` and of `strata` as text, and the other terms as a formula."""

    follow_up: list[str]
    strata: list[str]
    terms: str


class CoxParams(Params):
    formula: str = Field(description="The model, such as `Surv(time, died) ~ age + strata(site)`.")
    ties: Literal["efron", "breslow"] = Field("efron", description="How to treat tied events.")
    weights: ColumnOrExpression = Field(None, description="Each row's weight.")
    cluster: str | None = Field(None, description="A column of ids, for clustered errors.")
    where: Where = None
    tests: Literal["lr", "wald"] | None = Field(None, description="How to test each whole term.")
    by: By = None
    time_transform: Literal["identity", "log"] = Field(
        "identity", description="The function of time in the test of proportional hazards."
    )
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")
    max_iter: int = Field(100, ge=1, le=10_000, description="The most iterations to take.")

    @field_validator("formula")
    @classmethod
    def _is_a_cox_formula(cls, formula: str) -> str:
        parse_cox_formula(formula)
        return formula


def parse_cox_formula(source: str) -> CoxFormula:
    """What is taken out of the terms is blanked, so an error in the rest gives the right place."""
    tokens = Scanner(source, "formula")
    if tokens.peek().text != "Surv":
        raise tokens.error("it must start with Surv(time, event) or Surv(start, stop, event)")
    first, follow_up = tokens.peek(), _arguments(tokens)
    if len(follow_up) not in (2, 3):
        raise tokens.error("Surv() takes a time and an event, or a start, a stop and one", first)
    terms, strata, depth = list(source), [], 0
    terms[: tokens.peek().start] = " " * tokens.peek().start
    tokens.expect("~")
    while (token := tokens.peek()).kind != "end":
        function = token.text if tokens.peek(1).text == "(" else None
        if function in _HINTS:
            raise tokens.error(_HINTS[function])
        if function == "strata":
            is_added = not depth and tokens.peek(-1).text in ("~", "+")
            strata += _arguments(tokens)
            if not is_added or tokens.peek().text not in ("", "+", "-"):
                raise tokens.error("strata() can only be added, as a term by itself", token)
            terms[token.start : tokens.peek().start] = "1".ljust(tokens.peek().start - token.start)
        else:
            depth += {"(": 1, ")": -1}.get(tokens.take().text, 0)
    parse_formula("".join(terms))
    # The baseline hazard takes the intercept's place, so factors are always coded as beside one.
    return CoxFormula(follow_up, list(dict.fromkeys(strata)), "".join(terms) + " + 1")


def _arguments(tokens: Scanner) -> list[str]:
    """Read the call at the cursor."""
    tokens.take()
    tokens.expect("(")
    arguments: list[str] = []
    while not arguments or tokens.accept(","):
        first = tokens.peek()
        if tokens.peek(1).text == "=":
            raise tokens.error("give the arguments in order, without names; compare with ==")
        read_expression(tokens)
        arguments.append(tokens.since(first))
    tokens.expect(")")
    return arguments
