"""Aggregates and matrix products of the pooled table."""

from plait.algorithms.linalg.job import LinalgParams, linalg

__all__ = ["LinalgParams", "linalg"]
