"""Turns the exception that ended a task into the outcome that the coordinator is told."""

import traceback

from plait.api.errors import ApiError
from plait.api.work import Outcome
from plait.errors import GroupError, PeerError, PlaitError, RedisFullError, SecurityError
from plait.task import HandOver
from plait_worker.task.reporter import clean

_ATTEMPT_IS_OVER = 409


def outcome_of(error: BaseException, is_open: bool) -> Outcome:
    """Another library's error may quote a cell, so its text is sent only if the policy is open."""
    # Code between Plait and the algorithm may have wrapped the error in one of its own.
    # A `SecurityError` comes first, so that nothing that follows from it leads to a retry.
    for cause in sorted(_chain(error), key=lambda each: not isinstance(each, SecurityError)):
        match cause:
            case SecurityError():
                return Outcome(ending="failed", kind="SecurityError", message=clean(str(cause)))
            case HandOver():
                return Outcome(ending="handed_over")
            case ApiError(status=status) if status == _ATTEMPT_IS_OVER:
                return Outcome(ending="stopped")
            case RedisFullError():
                return Outcome(ending="failed", kind="RedisFullError", message=clean(str(cause)))
            case GroupError():
                peer = cause.rank if isinstance(cause, PeerError) else None
                return Outcome(ending="interrupted", message=clean(str(cause)), peer=peer)

    kind = type(error).__name__
    if isinstance(error, PlaitError):
        return Outcome(ending="failed", kind=kind, message=clean(str(error)))
    if is_open:
        message, trace = f"{kind}: {error}", traceback.format_exception(error)
    else:
        message = f"{kind}; the site's policy keeps the error's text in its worker's own log"
        trace = [*traceback.format_tb(error.__traceback__), kind]
    return Outcome(
        ending="failed", kind=kind, message=clean(message), traceback=clean("".join(trace))
    )


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
