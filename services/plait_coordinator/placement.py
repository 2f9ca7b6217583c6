"""Chooses workers for the jobs that wait, or says why they must go on waiting. Pure.

A job's tasks start together or not at all. Jobs are served oldest first. One that waits only for
busy slots holds the free ones that it will need, so that smaller jobs cannot starve it; one that
could not start even on an idle cluster holds nothing, and so is in nobody's way.
"""

from collections import Counter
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


def place(demands: Sequence[Demand], offers: Sequence[Offer]) -> list[Placed | list[Awaited]]:
    """For each demand in turn, its seats or what it waits for."""
    free = {offer.worker: offer.slots - offer.busy for offer in offers}
    return [_place_one(demand, offers, free) for demand in demands]


def _place_one(
    demand: Demand, offers: Sequence[Offer], free: dict[str, int]
) -> Placed | list[Awaited]:
    able = [offer for offer in offers if demand.algorithm in offer.versions]
    if None in demand.sites:
        # A worker that would refuse is chosen only if all would, so that the refusal is heard.
        able = [offer for offer in able if demand.algorithm not in offer.refused] or able
    if lacks := _lacks(demand, able, offers):
        return lacks

    # Ranks that ran different versions of an algorithm could agree on a wrong answer.
    by_version: dict[str, list[Offer]] = {}
    for offer in able:
        by_version.setdefault(offer.versions[demand.algorithm], []).append(offer)
    teams = [team for team in by_version.values() if not _lacks(demand, team, offers)]
    if not teams:
        found = sorted({f"{o.versions[demand.algorithm]} at site {o.site!r}" for o in able})
        reason = f"the workers have different versions of {demand.algorithm!r}: {', '.join(found)}"
        return [Awaited(reason=reason)]

    team = next((team for team in teams if None not in _seat(demand, team, dict(free))), teams[0])
    seats = _seat(demand, team, free)
    short = Counter(site for site, seat in zip(demand.sites, seats, strict=True) if seat is None)
    if not short:
        return Placed(tuple(seat for seat in seats if seat is not None))
    return [
        Awaited(site=site, reason=f"{_name(site)} is busy: the job needs {_slots(n)} more there")
        for site, n in short.items()
    ]


def _seat(
    demand: Demand, team: Sequence[Offer], free: dict[str, int]
) -> list[tuple[str, str] | None]:
    """Takes a slot from `free` for each rank that can have one, spreading them over workers."""
    seats: list[tuple[str, str] | None] = []
    for site in demand.sites:
        best = max(_at(site, team), key=lambda offer: free[offer.worker])
        if free[best.worker] > 0:
            free[best.worker] -= 1
            seats.append((best.worker, best.site))
        else:
            seats.append(None)
    return seats


def _lacks(demand: Demand, able: Sequence[Offer], offers: Sequence[Offer]) -> list[Awaited]:
    """What would hold the job up even if no other job ran."""
    lacks = []
    for site, needed in Counter(demand.sites).items():
        slots = sum(offer.slots for offer in _at(site, able))
        if slots >= needed:
            continue
        if not _at(site, offers):
            reason = "has no worker online"
        elif slots == 0:
            reason = f"has no worker online with the algorithm {demand.algorithm!r}"
        else:
            reason = f"has {_slots(slots)} and the job needs {needed}; add workers or slots"
        lacks.append(Awaited(site=site, reason=f"{_name(site)} {reason}"))
    return lacks


def _at(site: str | None, offers: Sequence[Offer]) -> list[Offer]:
    return [offer for offer in offers if site in (None, offer.site)]


def _name(site: str | None) -> str:
    return "the cluster" if site is None else f"site {site!r}"


def _slots(count: int) -> str:
    return f"{count} slot{'s' * (count != 1)}"
