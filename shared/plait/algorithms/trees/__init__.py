"""Gradient-boosted trees from pooled histograms."""

from plait.algorithms.trees.job import trees
from plait.algorithms.trees.params import TreesParams

__all__ = ["TreesParams", "trees"]
