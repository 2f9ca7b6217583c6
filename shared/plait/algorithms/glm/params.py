"""The parameters of `glm`, with every check that needs no data."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from plait.algorithms.common.params import Where
from plait.algorithms.glm.families import FAMILIES, FamilyName, LinkName
from plait.formula.expression import parse_expression
from plait.formula.terms import parse_formula
from plait.spec.strict import StrictModel


class GlmParams(StrictModel):
    formula: str = Field(description="The model, such as `y ~ age + C(cp, ref=1)`.")
    family: FamilyName = "gaussian"
    link: LinkName | None = Field(None, description="By default the family's canonical link.")
    weights: str | None = Field(None, description="A column or expression of prior weights.")
    offset: str | None = Field(None, description="A column or expression, such as `log(years)`.")
    where: Where = None
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")
    max_iter: int = Field(100, ge=1, le=10_000, description="The most iterations to take.")

    @field_validator("formula")
    @classmethod
    def _has_a_response(cls, formula: str) -> str:
        if parse_formula(formula).response is None:
            raise ValueError("bad formula: it needs a response before the ~")
        return formula

    @field_validator("weights", "offset")
    @classmethod
    def _is_a_name_or_an_expression(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"[^()`'\"]+|[^()]+ \([^()]*\)", text):
            parse_expression(text)
        return text

    @model_validator(mode="after")
    def _link_suits_the_family(self) -> Self:
        if self.link not in (None, *(links := FAMILIES[self.family].links)):
            raise ValueError(f"the {self.family} family takes the links {', '.join(links)}")
        return self

    @property
    def chosen_link(self) -> LinkName:
        return self.link or FAMILIES[self.family].links[0]
