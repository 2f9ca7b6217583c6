"""k-means clustering by Lloyd's iterations."""

from plait.algorithms.kmeans.job import KmeansParams, kmeans

__all__ = ["KmeansParams", "kmeans"]
