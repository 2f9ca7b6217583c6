"""Feeds events to the lifecycle, and carries out what it commands.

Live jobs are held in memory and written through to the store. Memory changes only after the store
has committed, so no worker or user ever sees a change that a crash could undo.
"""

import json
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from plait.api.schemas import Awaited, Failure
from plait.api.work import Start, TaskId
from plait_coordinator.dataset_warnings import PartReports
from plait_coordinator.lifecycle import events
from plait_coordinator.lifecycle.rules import advance
from plait_coordinator.lifecycle.state import JobState
from plait_coordinator.metrics import Metrics
from plait_coordinator.notifier import Notifier
from plait_coordinator.placement import AwaitedApproval, Planner, Requirements
from plait_coordinator.redis_monitor import RedisMonitor
from plait_coordinator.store import CoordinatorStore
from plait_coordinator.store.blobs import RESULT
from plait_coordinator.store.jobs import StoredJob, Submission
from plait_coordinator.worker_registry import WorkerRegistry

log = logging.getLogger(__name__)

# The next heartbeat or tick repeats what these events change, so they cause no database write.
_NOT_STORED = (events.Progressed, events.Ticked, events.CoordinatorBack)
_RECENT_JOBS = 50


class Dispatcher:
    """`live` has the jobs that have not ended. `waiting` says why a job has no workers yet."""

    def __init__(
        self,
        store: CoordinatorStore,
        workers: WorkerRegistry,
        redis: RedisMonitor,
        notifier: Notifier,
    ) -> None:
        self._store = store
        self._roster = workers
        self._redis = redis
        self._notifier = notifier
        self.metrics = Metrics()
        self.live = {job.id: job for job in store.jobs.live()}
        self.waiting: dict[str, list[Awaited]] = {}
        self.running = {id: job for id, job in self.live.items() if job.state.state == "running"}
        self._reports: dict[str, PartReports] = {}
        self._new: list[str] = []
        self._planner, self._plan_expires = Planner([]), math.inf
        self._planned_for: object = None
        self._may_need_approval = False
        self.restart_timers()
        # The last coordinator may have died between ending an attempt and clearing up after it.
        for job in store.jobs.last_ended(_RECENT_JOBS):
            redis.clear(job, None)

    def get(self, job: str) -> StoredJob | None:
        return self.live.get(job) or self._store.jobs.get(job)

    def add(self, submission: Submission, state: JobState, key: str | None) -> None:
        origin = f", to resume job {submission.resumed_from}" if submission.resumed_from else ""
        note = events.RecordEvent("queued", f"accepted from {submission.submitted_by}{origin}")
        with self._store.transaction():
            job = self._store.jobs.add(submission, state, key)
            self._store.journal.add_event(job.id, state, note, submission.created_at)
            self._store.database.after_commit(partial(self._after_commit, job, [note]))

    def apply(self, job_id: str, event: events.Event) -> None:
        """Apply an event to a job that has not ended. Call it once per job in a transaction."""
        if (job := self.live.get(job_id)) is None:
            return
        now = time.time()
        state, commands = advance(job.state, event, now, self._roster.lease)
        changed = job._replace(state=state)
        if not commands and (isinstance(event, _NOT_STORED) or state == job.state):
            self._update_memory(changed)
            return
        with self._store.transaction():
            self._store.jobs.save(job_id, state)
            for command in commands:
                if isinstance(command, events.RecordEvent):
                    self._store.journal.add_event(job_id, state, command, now)
                elif isinstance(command, events.KeepCheckpoints):
                    self._store.blobs.keep_checkpoints(job_id, command.keep)
            if state.ended:
                self._record_inspection(changed)
            self._store.database.after_commit(partial(self._after_commit, changed, commands))

    def start_task(self, task: TaskId, start: Start) -> None:
        """Record what a live task found in its part, and warn of mistakes that it shows."""
        if task.job not in self._reports:
            self._reports[task.job] = PartReports(self.live[task.job].submission)
        for warning in self._reports[task.job].add(task.rank, start):
            self.apply(task.job, events.Warned(warning))
        self.apply(task.job, events.Started(task.attempt, task.rank, start))

    def apply_to_running(self, event: events.Event) -> None:
        for job in list(self.running):
            self.apply(job, event)

    def restart_timers(self) -> None:
        """Restart every job's timers, after the coordinator itself was away."""
        for job in list(self.live):
            self.apply(job, events.CoordinatorBack())

    def schedule(self) -> None:
        """Start each waiting job that can start.

        The whole queue is planned again only if the workers, Redis or a job in it have changed.
        Otherwise only the new jobs are placed, with the slots that the last plan left.
        """
        if len(self.live) == len(self.running):
            return
        offers, now = self._roster.offers(self.busy()), time.time()
        obstacles = self._redis.problem, (cut_off := self._roster.sites_without_route())
        if (offers, obstacles) != self._planned_for or now >= self._plan_expires:
            self._planner, self._plan_expires = Planner(offers, cut_off), math.inf
            self.waiting, self._new = {}, list(self.live)
        # If the database fails below, the next call must begin again.
        self._planned_for, jobs, self._new = None, self._new, []
        for job in [self.live[id] for id in jobs if self.live[id].state.needs_workers]:
            if self._redis.problem:
                self.waiting[job.id] = [Awaited(reason=f"Redis is away: {self._redis.problem}")]
            elif now < job.state.not_before:
                reason = f"pausing before the next attempt: {job.state.attempts[-1].ending}"
                self.waiting[job.id] = [Awaited(reason=reason)]
                self._plan_expires = min(self._plan_expires, job.state.not_before)
            elif isinstance(answer := self._planner.place(_requirements(job)), list):
                self.waiting[job.id] = answer
                if any(isinstance(awaited, AwaitedApproval) for awaited in answer):
                    self._may_need_approval = True
            else:
                for warning in self._redis.warnings:
                    self.apply(job.id, events.Warned(warning))
                self.apply(job.id, answer)
        if jobs:
            self._wake_approvers()
            busy = self.busy()
            offers = [replace(offer, busy=busy[offer.worker]) for offer in offers]
        self._planned_for = offers, obstacles

    def awaiting_approval(self, site: str) -> list[str]:
        """The jobs that a site has to be asked about."""
        return [
            id
            for id, reasons in self.waiting.items()
            if any(isinstance(each, AwaitedApproval) and each.site == site for each in reasons)
            and id in self.live
            and site not in self.live[id].state.approved_at
        ]

    def busy(self) -> Counter[str]:
        """How many tasks each worker holds."""
        return Counter(worker for worker, _ in self._placed_tasks())

    def tasks_of(self, worker: str) -> list[TaskId]:
        return [task for holder, task in self._placed_tasks() if holder == worker]

    def _placed_tasks(self) -> Iterator[tuple[str, TaskId]]:
        for job in self.running.values():
            for rank, task in enumerate(job.state.tasks):
                if task.live and task.worker is not None:
                    yield task.worker, TaskId(job.id, job.state.attempt, rank)

    def _update_memory(self, job: StoredJob) -> None:
        if (old := self.live.get(job.id)) is None:
            self._new.append(job.id)
        else:
            if not job.submission.spec.private:
                self.metrics.count(old.state, job.state)
            if old.state.needs_workers or job.state.state != "running":
                self._planned_for = None
        self.live[job.id] = self.running[job.id] = job
        if job.state.state != "running":
            del self.running[job.id]
            self._reports.pop(job.id, None)
        if job.state.ended:
            del self.live[job.id]

    def _after_commit(self, job: StoredJob, commands: list[events.Command]) -> None:
        self._update_memory(job)
        for command in commands:
            if isinstance(command, events.DeleteRedisKeys):
                self._redis.clear(job.id, command.attempt)
            elif isinstance(command, events.RecordEvent):
                about = {"job": job.id, "attempt": job.state.attempt or None, "rank": command.rank}
                log.info("job %s: %s", job.id, command.message, extra=about)
        self._notifier.notify(job.id, *{task.worker for task in job.state.tasks if task.worker})
        self._wake_approvers()

    def _wake_approvers(self) -> None:
        if self._may_need_approval:
            members = self._roster.members.items()
            self._notifier.notify(*(id for id, each in members if each.registration.needs_approval))

    def _record_inspection(self, job: StoredJob) -> None:
        """If the job inspected a registered dataset, store the outcome with that dataset."""
        if (dataset := self._store.datasets.inspected_by(job.id)) is None:
            return
        result = self._store.blobs.get(job.id, "result", RESULT)
        if job.state.state == "succeeded" and result is not None:
            found = json.loads(self._store.folder.path(result).read_bytes())
            update = {"state": "ready", "schema_": found.get("schema")}
            update |= {name: found.get(name) for name in ("map", "parts", "comparison", "flow")}
        else:
            cancelled = Failure(kind="Cancelled", message="the inspection was cancelled")
            update = {"state": "failed", "error": job.state.error or cancelled}
        self._store.datasets.put(dataset.model_copy(update=update))


def _requirements(job: StoredJob) -> Requirements:
    anywhere = job.submission.dataset is None
    sites = tuple(None if anywhere else task.site for task in job.state.tasks)
    return Requirements(job.submission.spec.algorithm, sites, frozenset(job.state.approved_at))
