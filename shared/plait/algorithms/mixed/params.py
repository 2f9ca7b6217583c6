"""The parameters of `mixed`, with every check that needs no data."""

import re
from typing import Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from plait.fields import ColumnOrExpression, ModelFormula, Params, Where

FamilyName = Literal["gaussian", "binomial", "poisson"]

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_RANDOM_TERM = re.compile(r"(?<=[~+])\s*\(([^()|]*)\|([^()]*)\)(?=\s*(?:[-+]|$))")


class MixedParams(Params):
    formula: str = Field(description="The model, such as `y ~ age + (1 | id)` or `(1 | site)`.")
    family: FamilyName = "gaussian"
    weights: ColumnOrExpression = Field(None, description="Each row's prior weight.")
    offset: ColumnOrExpression = Field(None, description="An offset, such as `log(years)`.")
    where: Where = None
    event: bool | int | float | str | None = Field(
        None, description="Which of a binomial response's two values to model."
    )
    reml: bool = Field(True, description="For the gaussian family: REML, or else ML.")
    nodes: int = Field(1, ge=1, le=100, description="Nodes of quadrature. 1 is Laplace's method.")
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")
    max_iter: int = Field(100, ge=1, le=10_000, description="The most iterations to take.")

    @field_validator("formula")
    @classmethod
    def _has_one_random_intercept(cls, formula: str) -> str:
        try:
            TypeAdapter(ModelFormula).validate_python(split_formula(formula)[0])
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return formula

    @model_validator(mode="after")
    def _event_is_binomial(self) -> Self:
        if self.event is not None and self.family != "binomial":
            raise ValueError("`event` needs the family binomial")
        return self

    @property
    def method(self) -> str:
        if self.family == "gaussian":
            return "REML" if self.reml else "ML"
        return "Laplace" if self.nodes == 1 else "quadrature"


def split_formula(formula: str) -> tuple[str, str]:
    """The formula of the fixed terms, and the column that names the groups."""
    unquoted = _QUOTED.sub(lambda match: "_" * len(match[0]), formula)
    found = [
        match
        for match in _RANDOM_TERM.finditer(unquoted)
        if unquoted.count("(", 0, match.start()) == unquoted.count(")", 0, match.start())
    ]
    if not found:
        raise ValueError("add a random intercept, as in y ~ x + (1 | id); without one, use `glm`")
    [match, *others] = found
    group = formula[slice(*match.span(2))].strip()
    if others or match[1].strip() != "1" or re.search(r"[|:/+*]", match[2]) or not group:
        raise ValueError(
            "the model takes one random intercept, (1 | COLUMN), and no random slope or second "
            "level; groups lie within sites, so for both levels write y ~ x + site + (1 | id)"
        )
    if (group := group.strip("`")) == "residual":
        raise ValueError("the groups' column cannot be called 'residual'; rename it")
    # Blanks keep the positions that an error in the rest of the formula gives.
    start, end = match.span()
    if formula[start - 1] == "+":
        return formula[: start - 1] + " " * (end - start + 1) + formula[end:], group
    return formula[:start] + "1".ljust(end - start) + formula[end:], group
