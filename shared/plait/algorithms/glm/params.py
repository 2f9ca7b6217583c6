"""The parameters of `glm`, with every check that needs no data."""

from typing import Self

from pydantic import Field, model_validator

from plait.algorithms.glm.families import FAMILIES, FamilyName, LinkName
from plait.fields import ColumnOrExpression, ModelFormula, Params, Where


class GlmParams(Params):
    formula: ModelFormula = Field(description="The model, such as `y ~ age + C(cp, ref=1)`.")
    family: FamilyName = "gaussian"
    link: LinkName | None = Field(None, description="By default the family's canonical link.")
    weights: ColumnOrExpression = Field(None, description="Each row's prior weight.")
    offset: ColumnOrExpression = Field(None, description="An offset, such as `log(years)`.")
    where: Where = None
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")
    max_iter: int = Field(100, ge=1, le=10_000, description="The most iterations to take.")

    @model_validator(mode="after")
    def _link_suits_the_family(self) -> Self:
        if self.link not in (None, *(links := FAMILIES[self.family].links)):
            raise ValueError(f"the {self.family} family takes the links {', '.join(links)}")
        return self

    @property
    def chosen_link(self) -> LinkName:
        return self.link or FAMILIES[self.family].links[0]
