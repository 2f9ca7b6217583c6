"""Seals a task's checkpoints, which may hold its site's own numbers, if the site has a key."""

import hashlib
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from plait.api.work import Assignment, JobTerms
from plait.errors import SecurityError
from plait.secure import SEALED_PREFIX, SiteKey, open_stream, seal_stream
from plait.secure.site_keys import load_or_create_key


class CheckpointSeal:
    """A checkpoint opens only for the job, rank, step and data for which it was sealed.

    A job without a dataset holds nothing of the site's, and its ranks may move to other sites. So
    its checkpoints are not sealed.
    """

    def __init__(
        self, work: Assignment, terms: JobTerms, key: SiteKey | None, fingerprint: str | None
    ) -> None:
        self._key = key if work.part else None
        self._job, self._rank = work.first_job or work.task.job, work.task.rank
        described = f"{terms.digest()} {work.size} {fingerprint}"
        self._digest = hashlib.sha256(described.encode()).hexdigest()[:32]

    def writer(self, sink: IO[bytes], step: int) -> AbstractContextManager[IO[bytes]]:
        if self._key is None:
            return nullcontext(sink)
        return seal_stream(sink, self._key, self._label(step))

    def open(self, stored: IO[bytes], step: int, scratch: IO[bytes]) -> IO[bytes]:
        """The checkpoint's content: `stored` itself, or `scratch` once all of it is verified."""
        stored.seek(0)
        is_sealed = stored.read(len(SEALED_PREFIX)) == SEALED_PREFIX
        stored.seek(0)
        if self._key is None:
            if is_sealed:
                raise SecurityError(
                    f"{self._label(step)} is sealed, and this worker has no key; "
                    "start it with the site's --key, and resume the job"
                )
            return stored
        if not is_sealed:
            raise SecurityError(
                f"{self._label(step)} is not sealed, so it may be forged; "
                "if the job began before the site had its key, submit it again"
            )
        with stored, open_stream(stored, self._key, self._label(step)) as content:
            shutil.copyfileobj(content, scratch)
        return scratch

    def _label(self, step: int) -> str:
        # The key is derived from this text, so stored checkpoints depend on its wording.
        return f"the checkpoint of job {self._job} ({self._digest}), rank {self._rank}, step {step}"


class OwnStateSeal(CheckpointSeal):
    """Seals a site's own part of a shared model's checkpoint, also if the site has no key.

    A resume may change such a job's params and sites, so the seal is bound to neither. A site
    without a key uses one that the worker makes in its state folder. That folder may not outlive
    the worker, so a file that does not open then counts as lost.
    """

    def __init__(
        self, work: Assignment, key: SiteKey | None, fingerprint: str | None, state: Path
    ) -> None:
        super().__init__(work, work.terms, key, fingerprint)
        self.has_site_key = self._key is not None
        self._spare = state / f"{work.part.site}.checkpoints.key" if work.part else None
        part = work.part and work.part.model_dump_json(exclude_defaults=True)
        described = f"{work.algorithm} {part} {fingerprint}"
        self._digest = hashlib.sha256(described.encode()).hexdigest()[:32]

    def require_key(self) -> None:
        """Call it before anything secret is written."""
        if self._key is None and self._spare is not None:
            self._spare.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._key = load_or_create_key(self._spare)

    def try_open(self, stored: IO[bytes], step: int, scratch: IO[bytes]) -> IO[bytes] | None:
        if stored.read(len(SEALED_PREFIX)) == SEALED_PREFIX:
            self.require_key()
        try:
            return self.open(stored, step, scratch)
        except SecurityError:
            if self.has_site_key:
                raise
            return None

    def _label(self, step: int) -> str:
        return f"the site's state in job {self._job} ({self._digest}), round {step}"
