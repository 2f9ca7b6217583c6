"""The first table of a study."""

from plait.algorithms.describe.job import DescribeParams, describe

__all__ = ["DescribeParams", "describe"]
