"""The first table of a study."""

from plait.algorithms.describe.algorithm import DescribeParams, describe

__all__ = ["DescribeParams", "describe"]
