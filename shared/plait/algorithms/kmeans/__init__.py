"""k-means clustering by Lloyd's iterations."""

from plait.algorithms.kmeans.model import KmeansParams, kmeans

__all__ = ["KmeansParams", "kmeans"]
