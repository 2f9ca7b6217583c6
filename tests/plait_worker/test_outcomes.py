import pytest

from plait.api.errors import ApiError
from plait.errors import DataError, PeerError, RedisFullError, SecurityError, TransportError
from plait.task import HandOver
from plait_worker.task.outcomes import outcome_of


def wrapped(cause):
    error = RuntimeError("a library's own error")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "ending", "peer"),
    [
        (HandOver(), "handed_over", None),
        (PeerError("job", 2, "died"), "interrupted", 2),
        (wrapped(PeerError("job", 2, "died")), "interrupted", 2),
        (TransportError("gone"), "interrupted", None),
        (wrapped(SecurityError("altered")), "failed", None),
        (RedisFullError("full"), "failed", None),
        (ApiError("the attempt is over", 409), "stopped", None),
        (ApiError("no such file", 422), "failed", None),
        (MemoryError(), "failed", None),
    ],
)
def test_only_accidents_lead_to_another_attempt(error, ending, peer):
    outcome = outcome_of(error, is_open=True)
    assert (outcome.ending, outcome.peer) == (ending, peer)


def test_a_security_error_is_the_cause_whatever_follows_from_it():
    error = PeerError("job", 2, "left")
    error.__context__ = SecurityError("altered")
    outcome = outcome_of(error, is_open=False)
    assert (outcome.ending, outcome.kind, outcome.message) == ("failed", "SecurityError", "altered")


@pytest.mark.parametrize("error", [KeyError("Ada"), wrapped(KeyError("Ada"))])
def test_no_foreign_text_leaves_a_site_that_is_not_open(error):
    assert "Ada" in outcome_of(error, is_open=True).model_dump_json()
    assert "Ada" not in outcome_of(error, is_open=False).model_dump_json()


def test_plaits_own_errors_leave_whole_but_without_their_causes():
    error = DataError("x.csv, line 3: not a number")
    error.__cause__ = ValueError("Ada")
    outcome = outcome_of(error, is_open=False)
    assert (outcome.message, outcome.traceback) == (str(error), None)
