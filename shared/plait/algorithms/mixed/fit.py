"""What the linear and the generalised fit have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

from plait.arrays import Floats


@dataclass(frozen=True)
class Estimates:
    """`root @ root.T` is the coefficients' covariance. Both are in the design's columns.

    `deviance` is -2 times the log-likelihood, and `null_deviance` the same without groups.
    """

    coefficients: Floats
    root: Floats
    variance: float
    residual_variance: float | None
    deviance: float
    null_deviance: float
    iterations: int
    converged: bool


class Fit(Protocol):
    """Each step is one sum over the parts, and a decision that depends on that sum alone."""

    @property
    def is_done(self) -> bool: ...

    def advance(self) -> None:
        """Collective. It changes no state until its last collective call has returned."""

    def estimates(self) -> Estimates: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
