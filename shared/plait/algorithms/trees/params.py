"""The parameters of `trees`."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from plait.algorithms.common.search import SearchParams
from plait.fields import Categorical, Names, Where, check_label

MAX_BINS = 256


class TreesParams(SearchParams):
    SEARCHABLE: ClassVar = (
        *("rounds", "depth", "learning_rate", "bins", "penalty", "min_leaf"),
        *("subsample", "column_sample", "validation", "early_stopping"),
    )

    loss: Literal["logistic", "squared", "softmax", "poisson"] = "logistic"
    label: str = Field("label", description="The column or expression to predict.")
    features: Names = Field(None, description="By default all columns that have no other role.")
    weights: str | None = Field(None, description="A column or expression of row weights.")
    rounds: int = Field(
        100, ge=1, le=100_000, description="Each adds a tree, or one for each class of softmax."
    )
    depth: int = Field(6, ge=1, le=20, description="The most splits from a root to a leaf.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="The factor on each leaf's value.")
    bins: int = Field(MAX_BINS, ge=2, le=MAX_BINS, description="The most bins of a feature.")
    penalty: float = Field(1, ge=0, description="The L2 penalty on leaves, XGBoost's `lambda`.")
    min_leaf: int = Field(1, ge=1, description="The fewest rows in a leaf, a bin or a level.")
    subsample: float = Field(1, gt=0, le=1, description="The share of rows that a round uses.")
    column_sample: float = Field(1, gt=0, le=1, description="The share of features for a tree.")
    validation: float | None = Field(
        None, gt=0, lt=1, description="The share of rows to hold out; 0.1 with `early_stopping`."
    )
    early_stopping: int | None = Field(
        None, ge=1, description="Stop after so many rounds without a better held-out loss."
    )
    categorical: Categorical = ()
    where: Where = None

    @model_validator(mode="after")
    def _label_is_no_feature(self) -> Self:
        check_label(self.label, self.features)
        return self

    @property
    def held_out_share(self) -> float:
        return self.validation or (0.1 if self.early_stopping else 0.0)
