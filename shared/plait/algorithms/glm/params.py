"""The parameters of `glm`, with every check that needs no data."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from plait.algorithms.common.search import SearchParams
from plait.algorithms.glm.families import FAMILIES, Binomial, FamilyName, LinkName
from plait.fields import By, ColumnOrExpression, ModelFormula, Where


class GlmParams(SearchParams):
    SEARCHABLE: ClassVar = ("formula", "link")

    formula: ModelFormula = Field(description="The model, such as `y ~ age + C(cp, ref=1)`.")
    family: FamilyName = "gaussian"
    link: LinkName | None = Field(None, description="By default the family's usual link.")
    weights: ColumnOrExpression = Field(None, description="Each row's prior weight.")
    offset: ColumnOrExpression = Field(None, description="An offset, such as `log(years)`.")
    where: Where = None
    event: bool | int | float | str | None = Field(
        None, description="Which of a binomial response's two values to model."
    )
    se: Literal["model", "HC0", "HC1", "HC3"] | None = Field(
        None, description="The standard errors: by default `model`, or with `cluster` HC1."
    )
    cluster: str | None = Field(
        None, min_length=1, description="A column that groups rows which are not independent."
    )
    tests: Literal["lr", "wald"] | None = Field(
        None, description="Test each whole term, by its likelihood ratio or by Wald's test."
    )
    by: By = None
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")
    max_iter: int = Field(100, ge=1, le=10_000, description="The most iterations to take.")

    @model_validator(mode="after")
    def _link_suits_the_family(self) -> Self:
        if self.link not in (None, *(links := FAMILIES[self.family].links)):
            raise ValueError(f"the {self.family} family takes the links {', '.join(links)}")
        return self

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.event is not None and not self.is_binomial:
            raise ValueError("`event` needs the family binomial or quasibinomial")
        if self.cluster and self.chosen_se not in ("HC0", "HC1"):
            raise ValueError("with `cluster`, `se` must be HC1 or HC0")
        return self

    @property
    def is_binomial(self) -> bool:
        return isinstance(FAMILIES[self.family], Binomial)

    @property
    def is_quasi(self) -> bool:
        return self.family.startswith("quasi")

    @property
    def has_dispersion(self) -> bool:
        """Whether the dispersion is estimated from Pearson's statistic."""
        return self.is_quasi or FAMILIES[self.family].has_dispersion

    @property
    def has_ratios(self) -> bool:
        return self.chosen_link in ("log", "logit")

    @property
    def chosen_se(self) -> str:
        return self.se or ("HC1" if self.cluster else "model")

    @property
    def chosen_link(self) -> LinkName:
        return self.link or FAMILIES[self.family].links[0]
