"""Survival curves of the pooled table, with medians and the log-rank test."""

from plait.algorithms.kaplan_meier.job import KaplanMeierParams, kaplan_meier

__all__ = ["KaplanMeierParams", "kaplan_meier"]
