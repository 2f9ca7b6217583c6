"""Linear and generalised linear models with a random intercept."""

from plait.algorithms.mixed.job import mixed
from plait.algorithms.mixed.params import MixedParams

__all__ = ["MixedParams", "mixed"]
