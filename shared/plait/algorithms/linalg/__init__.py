"""Aggregates and matrix products of the pooled table."""

from plait.algorithms.linalg.job import linalg
from plait.algorithms.linalg.params import LinalgParams

__all__ = ["LinalgParams", "linalg"]
