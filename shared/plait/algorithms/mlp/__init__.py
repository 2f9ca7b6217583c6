"""A neural network for classification or regression on a federated table."""

from plait.algorithms.mlp.job import mlp

__all__ = ["mlp"]
