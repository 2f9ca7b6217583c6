"""What a running task stores and fetches. A task whose attempt is over gets 409."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.responses import FileResponse

from plait.api.work import Start, TaskId
from plait.spec.job import Name
from plait_coordinator.admission import attach_input, check_input_is_named
from plait_coordinator.lifecycle.events import CheckpointStored
from plait_coordinator.lifecycle.state import Checkpoint, JobState
from plait_coordinator.routes.dependencies import LIMIT_DEPTH, CoordinatorDep, SiteCaller
from plait_coordinator.routes.files import DOWNLOAD, UPLOAD, receive, send
from plait_coordinator.store.blobs import RESULT, SHARED_FILES, Kind, SharedFile, checkpoint_name

router = APIRouter(prefix="/tasks/{job}/{attempt}/{rank}", tags=["tasks"])


@dataclass(frozen=True)
class _Task:
    coordinator: CoordinatorDep
    job: str
    attempt: int
    rank: int

    def check(self) -> JobState:
        """The job's state, if this task is live. Call it again after an upload."""
        job = self.coordinator.dispatcher.live.get(self.job)
        if job is None or not job.state.is_live(self.attempt, self.rank):
            raise HTTPException(409, f"attempt {self.attempt} of job {self.job} is over")
        return job.state

    async def store(
        self, request: Request, kind: Kind, name: str, event: CheckpointStored | None = None
    ) -> None:
        async with receive(self.coordinator.store, request) as blob:
            self.check()
            self.coordinator.store.blobs.put(self.job, kind, name, blob)
            if event is not None and self._is_whole(event):
                self.coordinator.dispatcher.apply(self.job, event)

    def _is_whole(self, event: CheckpointStored) -> bool:
        """A late upload of an earlier step may have had the shared files cleared away."""
        checkpoint, blobs = Checkpoint(event.attempt, event.step), self.coordinator.store.blobs
        names = (checkpoint_name(checkpoint, file) for file in SHARED_FILES if event.model)
        return all(blobs.get(self.job, "checkpoint", name) for name in names)


async def _live_task(
    coordinator: CoordinatorDep, caller: SiteCaller, job: str, attempt: int, rank: int
) -> _Task:
    task = _Task(coordinator, job, attempt, rank)
    caller.require_site(task.check().tasks[rank].site)
    return task


LiveTask = Annotated[_Task, Depends(_live_task)]
Step = Annotated[int, Path(ge=0, lt=2**63)]


@router.put("/start", status_code=204)
async def start_task(task: LiveTask, start: Start) -> None:
    """Record the data's fingerprint and the numeric environment, before any computing."""
    task.check()
    task.coordinator.dispatcher.start_task(TaskId(task.job, task.attempt, task.rank), start)
    task.check()


@router.put("/checkpoints/{step}", status_code=204, **UPLOAD)
async def put_checkpoint(
    task: LiveTask, step: Step, request: Request, model: Name | None = None
) -> None:
    """Store this rank's state after `step` steps. `model` names the shared model, if any."""
    name = checkpoint_name(Checkpoint(task.attempt, step), task.rank)
    event = CheckpointStored(task.attempt, task.rank, step, model)
    await task.store(request, "checkpoint", name, event)


@router.put("/checkpoints/{step}/{file}", status_code=204, **UPLOAD)
async def put_shared_file(task: LiveTask, step: Step, file: SharedFile, request: Request) -> None:
    """Store the model that all ranks share after `step` rounds, or their other shared state."""
    if task.rank != 0:
        raise HTTPException(403, "only rank 0 stores what the ranks share")
    await task.store(request, "checkpoint", checkpoint_name(Checkpoint(task.attempt, step), file))


@router.get("/checkpoint", **DOWNLOAD)
async def get_checkpoint(task: LiveTask, file: SharedFile | None = None) -> FileResponse:
    """This rank's state, or a shared `file`, at the last checkpoint that every rank stored."""
    checkpoint, store = task.check().checkpoint, task.coordinator.store
    name = checkpoint_name(checkpoint, file or task.rank) if checkpoint else ""
    if (blob := store.blobs.get(task.job, "checkpoint", name)) is None:
        raise HTTPException(404, f"job {task.job} has no checkpoint")
    return send(store, blob)


@router.put("/result", status_code=204, **UPLOAD)
async def put_result(task: LiveTask, request: Request) -> None:
    """Store the result document. It is served once every rank has succeeded."""
    if task.rank != 0:
        raise HTTPException(403, "only rank 0 stores the result")
    await task.store(request, "result", RESULT)


@router.put("/artifacts/{name}", status_code=204, **UPLOAD)
async def put_artifact(task: LiveTask, name: Name, request: Request) -> None:
    """Store or replace one of the job's artifacts."""
    await task.store(request, "artifact", name)


@router.put("/records/{kind}/{name}", status_code=204, dependencies=[LIMIT_DEPTH])
async def put_record(task: LiveTask, kind: Name, name: Name, document: dict[str, Any]) -> None:
    """Keep a small document with the job."""
    task.check()
    task.coordinator.store.journal.put_record(task.job, kind, name, document)


@router.get("/inputs/{name}", **DOWNLOAD)
async def get_input(task: LiveTask, name: Name, source: Name | None = None) -> FileResponse:
    """An uploaded file, or an artifact of the job `source`. The job's params must name it."""
    check_input_is_named(task.coordinator.dispatcher.live[task.job].submission.spec, name, source)
    return send(
        task.coordinator.store, attach_input(task.coordinator.store, task.job, name, source)
    )
