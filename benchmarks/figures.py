"""What a benchmark returns: figures, each beside its peer or its limit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One row of the table.

    With a peer, the bounds apply to `ours / theirs`; without one, to `ours` itself. A peer that is
    named but has no figure is not installed.
    """

    name: str
    ours: float
    unit: str
    peer: str | None = None
    theirs: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self) -> float | None:
        if self.peer is None:
            return self.ours
        return None if self.theirs is None else self.ours / self.theirs

    @property
    def is_met(self) -> bool | None:
        """None where there is no target, or no peer to hold it against."""
        if self.judged is None or (self.at_most is None and self.at_least is None):
            return None
        is_low_enough = self.at_most is None or self.judged <= self.at_most
        return is_low_enough and (self.at_least is None or self.judged >= self.at_least)
