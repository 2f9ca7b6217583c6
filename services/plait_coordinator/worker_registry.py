"""The registered workers and their leases, and the sites that have ever had a worker.

Registrations are stored in the database, and leases only in memory. A coordinator that has just
started, or was itself stalled, gives every worker a new lease.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import Table

from plait.api.schemas import AlgorithmInfo, Worker, WorkerState
from plait.api.work import Registration
from plait_coordinator.placement import Offer
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import sites, workers

_KEEP_LOST_SECONDS = 600.0


@dataclass
class RegisteredWorker:
    """`connected` turns false when the long poll drops, an early sign that the worker has died."""

    registration: Registration
    state: WorkerState = "online"
    connected: bool = False
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def shown_state(self) -> WorkerState:
        has_no_route = self.state == "online" and self.registration.route == "none"
        return "no_route" if has_no_route else self.state


class WorkerRegistry:
    """Which workers are online, and which algorithms each site has installed."""

    def __init__(self, database: Database, lease: float) -> None:
        self.lease, self._database = lease, database
        self._sites = self._load(sites)
        self.members = {
            worker: RegisteredWorker(known) for worker, known in self._load(workers).items()
        }

    def _load(self, table: Table) -> dict[str, Registration]:
        rows = self._database.rows(table.select())
        key = table.columns[0].name
        return {getattr(row, key): Registration.model_validate(row.registration) for row in rows}

    @property
    def sites(self) -> list[str]:
        return sorted(self._sites)

    def register(self, worker: str, registration: Registration) -> None:
        document = registration.model_dump(mode="json")
        with self._database.transaction():
            self._database.put(workers, {"id": worker, "registration": document})
            self._database.put(sites, {"name": registration.site, "registration": document})
        self._sites[registration.site] = registration
        self.members[worker] = RegisteredWorker(registration, connected=True)

    def remove(self, worker: str) -> None:
        self._database.write(workers.delete().filter_by(id=worker))
        self.members.pop(worker, None)

    def forget_site(self, site: str) -> None:
        self._database.write(sites.delete().filter_by(name=site))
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

    def remove_long_lost(self) -> None:
        for worker in self._silent_for(self.lease + _KEEP_LOST_SECONDS):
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
                member.registration.needs_approval,
            )
            for worker, member in self.members.items()
            if self._takes_tasks(member)
        ]

    def sites_without_route(self) -> frozenset[str]:
        """The sites that have a worker which cannot reach Redis."""
        cut_off = (each for each in self.members.values() if each.shown_state == "no_route")
        return frozenset(member.registration.site for member in cut_off)

    def slots(self, site: str) -> int:
        return sum(registration.slots for registration in self._registrations(site))

    def algorithms(self) -> list[AlgorithmInfo]:
        """Each version of each algorithm, with the sites that have it."""
        found: dict[tuple[str, str], AlgorithmInfo] = {}
        where: dict[tuple[str, str], set[str]] = {}
        for site in self.sites:
            for registration in self._registrations(site):
                for info in registration.algorithms:
                    found[info.name, info.version] = info
                    where.setdefault((info.name, info.version), set()).add(site)
        return [found[k].model_copy(update={"sites": sorted(where[k])}) for k in sorted(found)]

    def describe(self, busy: Mapping[str, int]) -> list[Worker]:
        described = []
        for id, member in self.members.items():
            names = sorted(known.name for known in member.registration.algorithms)
            fields = vars(member.registration) | {"algorithms": names}
            described.append(
                Worker(id=id, state=member.shown_state, busy=busy.get(id, 0), **fields)
            )
        return sorted(described, key=lambda worker: (worker.site, worker.id))

    def _registrations(self, site: str) -> list[Registration]:
        """The registrations of the site's online workers, or else its most recent one."""
        present = [
            member.registration
            for member in self.members.values()
            if member.registration.site == site and member.state == "online"
        ]
        return present or [self._sites[site]]

    def _takes_tasks(self, member: RegisteredWorker) -> bool:
        recent = time.monotonic() - member.heard_at < self.lease / 2
        return member.shown_state == "online" and member.connected and recent

    def _silent_for(self, seconds: float) -> list[str]:
        horizon = time.monotonic() - seconds
        return [worker for worker, member in self.members.items() if member.heard_at < horizon]
