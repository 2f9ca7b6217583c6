"""Principal component analysis."""

from plait.algorithms.pca.job import PcaParams, pca

__all__ = ["PcaParams", "pca"]
