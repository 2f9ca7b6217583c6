"""Chooses workers for the jobs that wait, or says why they must go on waiting. Pure.

A job's tasks start together or not at all. Jobs are served oldest first. One that waits only for
busy slots holds the free ones that it will need, so that smaller jobs cannot starve it; one that
could not start even on an idle cluster holds nothing, and so is in nobody's way.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from plait.api.schemas import Awaited
from plait_coordinator.lifecycle.events import Placed


@dataclass(frozen=True)
class Offer:
    """A worker that takes tasks. `versions` maps its algorithms' names to their versions."""

    worker: str
    site: str
    slots: int
    busy: int
    versions: Mapping[str, str]
    refused: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Demand:
    """The site that each of a job's ranks needs, or `None` where any will do."""

    algorithm: str
    sites: tuple[str | None, ...]


# Workers by site. The key None has them all.
_Team = dict[str | None, list[Offer]]


class Planner:
    """Places jobs one at a time, oldest first, and remembers which slots they took or hold."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self._offers = _by_site(offers)
        self._free = {offer.worker: offer.slots - offer.busy for offer in offers}
        self._teams: dict[tuple[str, bool], tuple[_Team, list[_Team]]] = {}

    def place(self, demand: Demand) -> Placed | list[Awaited]:
        """A worker for each of the job's ranks, or what the job waits for."""
        able, versions = self._able(demand.algorithm, None in demand.sites)
        if lacks := self._lacks(demand, able):
            return lacks
        # Ranks that ran different versions of an algorithm could agree on a wrong answer.
        if not (teams := [team for team in versions if not self._lacks(demand, team)]):
            name = demand.algorithm
            found = sorted({f"{o.versions[name]} at site {o.site!r}" for o in able[None]})
            reason = f"the workers have different versions of {name!r}: {', '.join(found)}"
            return [Awaited(reason=reason)]
        fitting = (team for team in teams if None not in _seat(demand, team, dict(self._free)))
        seats = _seat(demand, next(fitting, teams[0]), self._free)
        short = Counter(site for site, seat in zip(demand.sites, seats, strict=True) if not seat)
        if not short:
            return Placed(tuple(seat for seat in seats if seat is not None))
        return [
            Awaited(
                site=site, reason=f"{_name(site)} is busy: the job needs {_slots(n)} more there"
            )
            for site, n in short.items()
        ]

    def _able(self, algorithm: str, anywhere: bool) -> tuple[_Team, list[_Team]]:
        """The workers that have an algorithm: all of them, and those of each version."""
        if (algorithm, anywhere) not in self._teams:
            able = [offer for offer in self._offers[None] if algorithm in offer.versions]
            if anywhere:
                # A worker that would refuse is chosen only if all would, so the user sees why.
                able = [offer for offer in able if algorithm not in offer.refused] or able
            versions = dict.fromkeys(offer.versions[algorithm] for offer in able)
            teams = [_by_site([o for o in able if o.versions[algorithm] == v]) for v in versions]
            self._teams[algorithm, anywhere] = _by_site(able), teams
        return self._teams[algorithm, anywhere]

    def _lacks(self, demand: Demand, team: _Team) -> list[Awaited]:
        """What would hold the job up even if no other job ran."""
        lacks = []
        for site, needed in Counter(demand.sites).items():
            if (slots := sum(offer.slots for offer in team[site])) >= needed:
                continue
            if not self._offers[site]:
                reason = "has no worker online"
            elif slots == 0:
                reason = f"has no worker online with the algorithm {demand.algorithm!r}"
            else:
                reason = f"has {_slots(slots)} and the job needs {needed}; add workers or slots"
            lacks.append(Awaited(site=site, reason=f"{_name(site)} {reason}"))
        return lacks


def _by_site(offers: Sequence[Offer]) -> _Team:
    team: _Team = defaultdict(list, {None: list(offers)})
    for offer in offers:
        team[offer.site].append(offer)
    return team


def _seat(demand: Demand, team: _Team, free: dict[str, int]) -> list[tuple[str, str] | None]:
    """Takes a slot from `free` for each rank that can have one, spreading them over workers."""
    seats: list[tuple[str, str] | None] = []
    for site in demand.sites:
        best = max(team[site], key=lambda offer: free[offer.worker])
        if free[best.worker] > 0:
            free[best.worker] -= 1
            seats.append((best.worker, best.site))
        else:
            seats.append(None)
    return seats


def _name(site: str | None) -> str:
    return "the cluster" if site is None else f"site {site!r}"


def _slots(count: int) -> str:
    return f"{count} slot{'s' * (count != 1)}"
