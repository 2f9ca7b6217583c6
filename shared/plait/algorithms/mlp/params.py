"""The parameters of `mlp`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from plait.fields import Categorical, Missing, Names, Params, Where, check_label

Width = Annotated[int, Field(ge=1)]


class MlpParams(Params):
    label: str = Field("label", description="The column or expression to predict.")
    features: Names = Field(None, description="By default all columns but the label.")
    objective: Literal["auto", "classification", "regression"] = Field(
        "auto", description="`auto` classifies text, booleans and up to 32 distinct whole numbers."
    )
    hidden: Annotated[tuple[Width, ...], Field(max_length=64)] | Width = Field(
        (128,), description="The width of each hidden layer."
    )
    epochs: int = Field(20, ge=1, le=1_000_000, description="Passes over the training rows.")
    batch_size: int = Field(64, ge=1, description="The rows in a step, over all parts.")
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="That of the first step; it falls linearly. 0.1, or 0.02 for regression.",
    )
    momentum: float = Field(0, ge=0, lt=1, description="The share of a step kept for the next.")
    validation: float = Field(0.1, ge=0, lt=1, description="The share of rows kept for scoring.")
    exchange: Literal["allreduce", "tail"] = Field(
        "allreduce", description="Add up exact updates, or share compressed ones."
    )
    staleness: int | None = Field(
        0, ge=0, description="With a tail, how many steps a rank may run ahead; null for any."
    )
    fraction: float | None = Field(
        None,
        gt=0,
        le=1,
        description="With a tail, the share of the weights to send a step: 0.002, or more for a "
        "small network.",
    )
    scale: bool = Field(True, description="Give each column a mean of 0 and a variance of 1.")
    categorical: Categorical = ()
    missing: Missing = "impute"
    where: Where = None

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        check_label(self.label, self.features)
        if self.exchange != "tail" and (self.staleness != 0 or self.fraction is not None):
            raise ValueError("`staleness` and `fraction` need `exchange: tail`")
        return self

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.hidden,) if isinstance(self.hidden, int) else self.hidden
