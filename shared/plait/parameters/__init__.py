"""Matrices too large to copy, hosted in partitions by the ranks of a group."""

from plait.parameters.client import Pending
from plait.parameters.functions import Block, get_function, update_function
from plait.parameters.matrix import ParameterMatrix
from plait.parameters.partitions import PartitionKey

__all__ = ["Block", "ParameterMatrix", "PartitionKey", "Pending", "get_function", "update_function"]
