"""Penalised linear models for wide and sparse tables."""

from plait.algorithms.linear.job import linear
from plait.algorithms.linear.params import LinearParams

__all__ = ["LinearParams", "linear"]
