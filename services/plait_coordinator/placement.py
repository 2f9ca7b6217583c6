"""Chooses workers for waiting jobs, or says why they must wait. It does no I/O.

A job's tasks start together or not at all, and the oldest job goes first. A job that waits only for
busy slots reserves the free ones that it needs, so that smaller jobs cannot starve it. A job that
could not start even on an idle cluster reserves nothing, and nor does one that waits for approval.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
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
    needs_approval: bool = False


@dataclass(frozen=True)
class Requirements:
    """The site that each of a job's ranks needs, or `None` where any will do."""

    algorithm: str
    sites: tuple[str | None, ...]
    approved_at: frozenset[str] = frozenset()


class AwaitedApproval(Awaited):
    """A site that has to be asked."""


# Workers by site. The key None has them all.
_Pool = dict[str | None, list[Offer]]


class Planner:
    """Places jobs one at a time, oldest first, and remembers which slots they took or hold."""

    def __init__(self, offers: Sequence[Offer], without_route: Collection[str] = ()) -> None:
        self._without_route = without_route
        self._offers = _by_site(offers)
        self._free = {offer.worker: offer.slots - offer.busy for offer in offers}
        self._approving = frozenset(offer.site for offer in offers if offer.needs_approval)
        self._pools: dict[tuple[str, bool, frozenset[str]], tuple[_Pool, list[_Pool]]] = {}

    def place(self, needs: Requirements) -> Placed | list[Awaited]:
        """A worker for each of the job's ranks, or what the job waits for."""
        anywhere, unasked = None in needs.sites, self._approving - needs.approved_at
        approvals: list[Awaited] = [
            AwaitedApproval(site=site, reason=f"{_name(site)} has yet to give its approval")
            for site in sorted(unasked)
            if anywhere or site in needs.sites
        ]
        # A job that can run anywhere asks for approval only if the other sites are not enough.
        barred = unasked if anywhere else frozenset()
        candidates, versions = self._candidates(needs.algorithm, anywhere, barred)
        shortages = self._shortages(needs, candidates)
        if anywhere and shortages:
            return approvals or shortages
        if not anywhere and (approvals or shortages):
            return approvals + shortages
        # Ranks that ran different versions of an algorithm could agree on a wrong answer.
        if not (pools := [pool for pool in versions if not self._shortages(needs, pool)]):
            name = needs.algorithm
            found = sorted({f"{o.versions[name]} at site {o.site!r}" for o in candidates[None]})
            reason = f"the workers have different versions of {name!r}: {', '.join(found)}"
            return [Awaited(reason=reason)]
        fitting = (pool for pool in pools if None not in _take_slots(needs, pool, dict(self._free)))
        slots = _take_slots(needs, next(fitting, pools[0]), self._free)
        short = Counter(site for site, slot in zip(needs.sites, slots, strict=True) if not slot)
        if not short:
            return Placed(tuple(slot for slot in slots if slot is not None))
        return [
            Awaited(
                site=site, reason=f"{_name(site)} is busy: the job needs {_slots(n)} more there"
            )
            for site, n in short.items()
        ]

    def _candidates(
        self, algorithm: str, anywhere: bool, barred: frozenset[str]
    ) -> tuple[_Pool, list[_Pool]]:
        """The workers that have an algorithm: all of them, and those of each version."""
        if (key := (algorithm, anywhere, barred)) not in self._pools:
            candidates = [
                o for o in self._offers[None] if algorithm in o.versions and o.site not in barred
            ]
            if anywhere:
                # A worker that would refuse is chosen only if all would, so the user sees why.
                candidates = [
                    offer for offer in candidates if algorithm not in offer.refused
                ] or candidates
            versions = dict.fromkeys(offer.versions[algorithm] for offer in candidates)
            pools = [
                _by_site([o for o in candidates if o.versions[algorithm] == v]) for v in versions
            ]
            self._pools[key] = _by_site(candidates), pools
        return self._pools[key]

    def _shortages(self, needs: Requirements, pool: _Pool) -> list[Awaited]:
        """What would hold the job up even if no other job ran."""
        shortages = []
        for site, needed in Counter(needs.sites).items():
            if (slots := sum(offer.slots for offer in pool[site])) >= needed:
                continue
            if site in self._without_route or (site is None and self._without_route):
                reason = "has a worker with no route to Redis; run `plait doctor` beside it"
            elif not self._offers[site]:
                reason = "has no worker online"
            elif slots == 0:
                reason = f"has no worker online with the algorithm {needs.algorithm!r}"
            else:
                reason = f"has {_slots(slots)} and the job needs {needed}; add workers or slots"
            shortages.append(Awaited(site=site, reason=f"{_name(site)} {reason}"))
        return shortages


def _by_site(offers: Sequence[Offer]) -> _Pool:
    pool: _Pool = defaultdict(list, {None: list(offers)})
    for offer in offers:
        pool[offer.site].append(offer)
    return pool


def _take_slots(
    needs: Requirements, pool: _Pool, free: dict[str, int]
) -> list[tuple[str, str] | None]:
    """Takes a slot from `free` for each rank that can have one, spreading them over workers."""
    slots: list[tuple[str, str] | None] = []
    for site in needs.sites:
        best = max(pool[site], key=lambda offer: free[offer.worker])
        if free[best.worker] > 0:
            free[best.worker] -= 1
            slots.append((best.worker, best.site))
        else:
            slots.append(None)
    return slots


def _name(site: str | None) -> str:
    return "the cluster" if site is None else f"site {site!r}"


def _slots(count: int) -> str:
    return f"{count} slot{'s' * (count != 1)}"
