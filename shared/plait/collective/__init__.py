"""Groups of ranks, and the calls that all of a group's ranks make together."""

from plait.collective.group import Group, join

__all__ = ["Group", "join"]
