"""Makes the job that goes on from an ended job's last checkpoint.

Most jobs go on exactly as they were. The checkpoint of a model that is trained in rounds depends on
no one rank, so such a job may get other params, lose sites and gain some. The sites that stay come
first among the new ranks, and keep their own files.
"""

import time
from dataclasses import replace

from plait.api.schemas import Change, ResumeRequest
from plait.errors import InputError
from plait.spec.job import files_named, parse_job
from plait.spec.strict import suggest
from plait_coordinator import admission
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.state import Checkpoint
from plait_coordinator.store.blobs import SHARED_FILES, checkpoint_name
from plait_coordinator.store.jobs import StoredJob, Submission


def obstacle(old: StoredJob) -> str | None:
    """Why a job cannot be resumed in its present state."""
    state = old.state
    if state.state in ("failed", "cancelled") or (state.ended and state.model and state.checkpoint):
        return None
    if state.model and not state.ended:
        return f"job {old.id} is {state.state}; cancel it first, which keeps its last checkpoint"
    return f"only a failed or cancelled job can be resumed; job {old.id} is {state.state}"


async def prepare(
    coordinator: Coordinator, old: StoredJob, changes: ResumeRequest, caller: str
) -> Submission:
    """The new job, or an `InputError` that says what is wrong with `changes`."""
    before = old.submission
    submission = replace(
        before,
        id=admission.new_id(),
        submitted_by=caller,
        created_at=time.time(),
        resumed_from=old.id,
        first_job=before.first_job or old.id,
    )
    if changes == ResumeRequest():
        if old.state.state == "succeeded":
            raise InputError(f"job {old.id} has succeeded; to go on, set a larger `rounds`")
        return submission
    if old.state.model is None or old.state.checkpoint is None:
        raise InputError(
            f"job {old.id} has no checkpoint of a model that is trained in rounds, so a resume "
            "keeps its settings: send no body; to change them, submit a job"
        )
    document = before.spec.model_dump(mode="json")
    document["params"] |= changes.params
    if before.dataset is not None:
        for site in changes.drop:
            if site not in before.dataset.sites:
                raise InputError(
                    f"the job has no site {site!r}; {suggest(site, before.dataset.sites)}"
                )
        kept = [part for part in before.dataset.parts if part.site not in changes.drop]
        if not kept:
            raise InputError("at least one of the job's sites must stay")
        if again := {part.site for part in kept} & {part.site for part in changes.add}:
            raise InputError(f"site {min(again)!r} is in the job; to change its data, also drop it")
        dataset = before.dataset.model_copy(update={"parts": [*kept, *changes.add]})
        document["dataset"] = dataset.model_dump(mode="json")
    elif changes.add or changes.drop:
        raise InputError("the job has no dataset, and so no sites to add or drop")
    checked = await admission.prepare(coordinator, parse_job(document), caller)
    change = _change(submission.id, old.state.checkpoint.step, changes)
    return replace(
        submission,
        spec=checked.spec,
        dataset=checked.dataset,
        changes=(*before.changes, change),
        registered_rows={},
    )


def is_repeat(earlier: StoredJob, old: str, changes: ResumeRequest) -> bool:
    """Whether the job `earlier` came from this same request."""
    made = [change for change in earlier.submission.changes if change.job == earlier.id]
    asked = [_change(earlier.id, change.step, changes) for change in made]
    is_same = made == asked if made else changes == ResumeRequest()
    return is_same and earlier.submission.resumed_from == old


def _change(job: str, step: int, changes: ResumeRequest) -> Change:
    added = list(dict.fromkeys(part.site for part in changes.add))
    dropped = list(dict.fromkeys(changes.drop))
    return Change(job=job, step=step, params=changes.params, added=added, dropped=dropped)


def submit(coordinator: Coordinator, old: StoredJob, new: Submission, key: str | None) -> None:
    """Queue the job with `old`'s checkpoint. If there is none, it starts afresh."""
    store = coordinator.store
    dropped = {site for change in new.changes if change.job == new.id for site in change.dropped}
    kept = [rank for rank, task in enumerate(old.state.tasks) if task.site not in dropped]
    with store.transaction():
        coordinator.dispatcher.add(new, old.state.resumed(admission.first_state(new), kept), key)
        if (checkpoint := old.state.checkpoint) is not None:
            stored = store.blobs.named(old.id, "checkpoint")
            files = [*enumerate(kept), *zip(SHARED_FILES, SHARED_FILES, strict=True)]
            for now, then in files:
                # A site that joined has no file before its first checkpoint.
                if blob := stored.get(checkpoint_name(checkpoint, then)):
                    name = checkpoint_name(Checkpoint(0, checkpoint.step), now)
                    store.blobs.put(new.id, "checkpoint", name, blob)
            # Artifacts from the steps before the checkpoint will not be written again.
            for name, blob in store.blobs.named(old.id, "artifact").items():
                if name != old.state.model:
                    store.blobs.put(new.id, "artifact", name, blob)
            store.journal.copy_records(old.id, new.id)
        for name, blob in store.blobs.named(old.id, "input").items():
            store.blobs.put(new.id, "input", name, blob)
        for name in dict.fromkeys(files_named(new.spec.params)):
            admission.attach_input(store, new.id, name, None)
