"""Scoring a fitted model on a federated dataset."""

from plait.algorithms.evaluate.job import EvaluateParams, evaluate

__all__ = ["EvaluateParams", "evaluate"]
