"""Node vectors by LINE (Tang and others, 2015), trained on a parameter matrix."""

from plait.algorithms.graph_embedding.job import graph_embedding

__all__ = ["graph_embedding"]
