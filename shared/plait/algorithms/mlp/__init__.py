"""A neural network for classification or regression on a federated table."""

from plait.algorithms.mlp.model import mlp

__all__ = ["mlp"]
