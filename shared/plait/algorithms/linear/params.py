"""The parameters of `linear`."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from plait.algorithms.common.search import SearchParams
from plait.fields import Categorical, Missing, Names, Where, check_label


class LinearParams(SearchParams):
    SEARCHABLE: ClassVar = (
        *("penalty", "l1_ratio", "scale", "fit_intercept"),
        *("solver", "learning_rate", "batch_size", "max_iter", "tol"),
    )

    loss: Literal["logistic", "hinge", "squared", "softmax"] = "logistic"
    label: str = Field("label", description="The column or expression to predict.")
    features: Names = Field(None, description="By default all columns that have no other role.")
    weights: str | None = Field(None, description="A column or expression of row weights.")
    fit_intercept: bool | None = Field(None, description="By default true, but false for sgd.")
    scale: bool = Field(False, description="Fit and penalise as if columns had a variance of 1.")
    penalty: float = Field(0, ge=0, description="The penalty's weight beside the mean loss.")
    l1_ratio: float = Field(0, ge=0, le=1, description="The share of the penalty that is L1.")
    solver: Literal["auto", "lbfgs", "sgd"] = Field("auto", description="`auto` is lbfgs.")
    learning_rate: float = Field(0.1, gt=0, description="The size of sgd's steps.")
    batch_size: int = Field(32, ge=1, description="The rows in a step of sgd, over all parts.")
    max_iter: int | None = Field(None, ge=1, description="By default 5,000, but 20 for sgd.")
    tol: float | None = Field(
        None,
        ge=0,
        description="The gradient at which lbfgs stops (1e-8), or the mean loss for sgd (1e-6).",
    )
    categorical: Categorical = ()
    missing: Missing = "impute"
    where: Where = None
    key: str | None = Field(None, description="A column that parts split by columns must share.")

    @model_validator(mode="after")
    def _label_is_no_feature(self) -> Self:
        check_label(self.label, self.features)
        return self

    @property
    def is_sgd(self) -> bool:
        return self.solver == "sgd"

    @property
    def has_intercept(self) -> bool:
        return not self.is_sgd if self.fit_intercept is None else self.fit_intercept

    @property
    def iteration_limit(self) -> int:
        return self.max_iter or (20 if self.is_sgd else 5_000)

    @property
    def tolerance(self) -> float:
        return (1e-6 if self.is_sgd else 1e-8) if self.tol is None else self.tol
