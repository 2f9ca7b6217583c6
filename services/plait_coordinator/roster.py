"""The workers and their leases.

A lease lives in memory alone. A coordinator that has just started, or has been held up, gives
every worker a fresh one: the silence was its own.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from plait.api.schemas import AlgorithmInfo, Worker, WorkerState
from plait.api.work import Registration
from plait_coordinator.placement import Offer
from plait_coordinator.store.workers import Workers

_FORGET_SECONDS = 600.0


@dataclass
class Member:
    """`connected` is false once the worker's poll has broken, which hints at its death early."""

    registration: Registration
    state: WorkerState = "online"
    connected: bool = False
    heard_at: float = field(default_factory=time.monotonic)


class Roster:
    """Who is there, and what each site has installed."""

    def __init__(self, store: Workers, lease: float) -> None:
        self.lease = lease
        self._store = store
        self._sites = store.sites()
        self.members = {worker: Member(known) for worker, known in store.registrations().items()}

    @property
    def sites(self) -> list[str]:
        return sorted(self._sites)

    def register(self, worker: str, registration: Registration) -> None:
        self._store.put(worker, registration)
        self._sites[registration.site] = registration
        self.members[worker] = Member(registration, connected=True)

    def remove(self, worker: str) -> None:
        self._store.delete(worker)
        self.members.pop(worker, None)

    def forget_site(self, site: str) -> None:
        self._store.delete_site(site)
        self._sites.pop(site, None)

    def renew(self, worker: str, draining: bool) -> bool:
        """Renew a lease, and say whether that changes which workers take tasks."""
        member = self.members[worker]
        before = self._takes_tasks(member)
        member.state = "draining" if draining or member.state == "draining" else "online"
        member.connected, member.heard_at = True, time.monotonic()
        return before != self._takes_tasks(member)

    def renew_all(self) -> None:
        for member in self.members.values():
            if member.state != "lost":
                member.connected, member.heard_at = False, time.monotonic()

    def expired(self) -> list[str]:
        """The workers whose leases have run out and that are not yet marked as lost."""
        silent = self._silent_for(self.lease)
        return [worker for worker in silent if self.members[worker].state != "lost"]

    def forget_the_long_lost(self) -> None:
        for worker in self._silent_for(self.lease + _FORGET_SECONDS):
            self.remove(worker)

    def offers(self, busy: Mapping[str, int]) -> list[Offer]:
        return [
            Offer(
                worker,
                member.registration.site,
                member.registration.slots,
                busy.get(worker, 0),
                {known.name: known.version for known in member.registration.algorithms},
                frozenset(member.registration.refused),
            )
            for worker, member in self.members.items()
            if self._takes_tasks(member)
        ]

    def slots(self, site: str) -> int:
        return sum(registration.slots for registration in self._registrations(site))

    def algorithms(self) -> list[AlgorithmInfo]:
        """Each version of each algorithm, with the sites that have it."""
        found: dict[tuple[str, str], AlgorithmInfo] = {}
        sites: dict[tuple[str, str], set[str]] = {}
        for site in self.sites:
            for registration in self._registrations(site):
                for info in registration.algorithms:
                    found[info.name, info.version] = info
                    sites.setdefault((info.name, info.version), set()).add(site)
        return [found[k].model_copy(update={"sites": sorted(sites[k])}) for k in sorted(found)]

    def describe(self, busy: Mapping[str, int]) -> list[Worker]:
        workers = [
            Worker(
                id=worker,
                state=member.state,
                busy=busy.get(worker, 0),
                algorithms=sorted(known.name for known in member.registration.algorithms),
                **member.registration.model_dump(
                    include={"site", "host", "slots", "version", "policy"}
                ),
            )
            for worker, member in self.members.items()
        ]
        return sorted(workers, key=lambda worker: (worker.site, worker.id))

    def _registrations(self, site: str) -> list[Registration]:
        """Those of the site's workers or, while it has none, the last that it had."""
        present = [
            member.registration
            for member in self.members.values()
            if member.registration.site == site and member.state == "online"
        ]
        return present or [self._sites[site]]

    def _takes_tasks(self, member: Member) -> bool:
        recent = time.monotonic() - member.heard_at < self.lease / 2
        return member.state == "online" and member.connected and recent

    def _silent_for(self, seconds: float) -> list[str]:
        horizon = time.monotonic() - seconds
        return [worker for worker, member in self.members.items() if member.heard_at < horizon]
