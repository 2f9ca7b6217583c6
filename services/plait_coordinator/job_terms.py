"""What a site is told of a job: the terms to which its approval and its checkpoints are bound."""

from plait.api.work import JobTerms
from plait.spec.job import files_named
from plait_coordinator.store.blobs import UPLOADS, BlobStore
from plait_coordinator.store.jobs import Submission


def terms_for(site: str | None, submission: Submission, blobs: BlobStore) -> JobTerms:
    """Without a `site`, the terms list neither sites nor parts."""
    spec, dataset = submission.spec, submission.dataset
    firsts = (
        submission.part(rank)
        for rank, (part, share) in enumerate(submission.shares if site else ())
        if part.site == site and share == 0
    )
    uploads = {
        name: blobs.get(submission.id, "input", f"{UPLOADS}/{name}")
        for name in files_named(spec.params)
    }
    return JobTerms(
        algorithm=spec.algorithm,
        params=spec.params,
        seed=spec.seed,
        sums=spec.sums,
        axis=dataset.axis if dataset else "rows",
        sites=sorted(dataset.sites) if dataset and site else [],
        parts=[part for part in firsts if part is not None],
        files={name: blob.sha256 for name, blob in uploads.items() if blob is not None},
    )
