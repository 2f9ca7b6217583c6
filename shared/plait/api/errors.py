"""The errors of a call to the coordinator."""

import ssl

from plait.api.schemas import Job
from plait.errors import PlaitError

# Advice by OpenSSL's verification code (X509_V_ERR_*).
_CERTIFICATE_ADVICE = {
    (2, 7, 18, 19, 20, 21): "name the authority that issued this certificate in PLAIT_CA",
    (9, 10): "renew it or its authority's certificate, or correct this machine's clock",
    (62, 64): "use a host name that it lists, or have it issued for this one",
}
_FORM_ADVICE = (
    "have it and its authority's certificate issued as under 'Certificates' in "
    "docs/deployment.md, since Python 3.13 and later check their extensions strictly"
)


class ApiError(PlaitError):
    """The coordinator refused a request, with the HTTP status `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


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


def explain_certificate(error: BaseException | None) -> str | None:
    """If a refused certificate caused `error`, the words "is not trusted (cause); remedy"."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    advice = (text for codes, text in _CERTIFICATE_ADVICE.items() if error.verify_code in codes)
    return f"is not trusted ({error.verify_message}); {next(advice, _FORM_ADVICE)}"
