"""The errors of a call to the coordinator."""

from plait.api.schemas import Job
from plait.errors import PlaitError


class ApiError(PlaitError):
    """The coordinator refused a request, with the HTTP status `status`.

    With status 429, `retry_after` has the seconds to wait before another try.
    """

    def __init__(self, message: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class UnreachableError(PlaitError, ConnectionError):
    """The coordinator gave no answer. The request may or may not have reached it."""


class WaitTimeoutError(PlaitError, TimeoutError):
    """A wait ran out of time. If it was for a job, the job keeps running."""


class JobError(PlaitError):
    """A job failed or was cancelled. `job` is its last state."""

    def __init__(self, job: Job) -> None:
        ending = f"failed: {job.error}" if job.error else f"was {job.state}"
        super().__init__(f"job {job.id} {ending}")
        self.job = job
