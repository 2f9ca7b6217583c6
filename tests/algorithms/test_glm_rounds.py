"""How many collective rounds a fit takes, and what happens if the ranks' CPUs round differently."""

import numpy as np
import pytest

from plait.algorithms.glm.fit import GlmFit
from plait.collective.communicator import Communicator
from tests.support.patients import dealt, runner, trial

PARTS = dealt(trial(400), 4)
LOGISTIC = {"formula": "died ~ age + dose + arm", "family": "binomial"}


@pytest.fixture
def rounds(monkeypatch):
    """What rank 0 calls each of its rounds."""
    names, handshake = [], Communicator.handshake

    def record(calls, what, *args):
        if calls.rank == 0:
            names.append(what)
        return handshake(calls, what, *args)

    monkeypatch.setattr(Communicator, "handshake", record)
    return names


def test_a_secure_logistic_fit_takes_two_rounds_a_pass_and_a_few_more(redis_url, rounds):
    result = runner(redis_url)("glm", LOGISTIC, PARTS)
    passes = result["iterations"] + 1
    # On a quick link the number of checkpoint votes depends on the clock.
    counted = [name for name in rounds if name != "the next of task.steps()"]
    assert "secure all_reduce(sum)" in counted
    assert "a broadcast" not in counted
    assert len(counted) <= 2 * passes + 13


def last_bit(fit):
    fit.newton.step = np.nextafter(fit.newton.step, np.inf)


def ends_early(fit):
    fit.newton.outcome = "converged"


def goes_on(fit):
    fit.newton.outcome = None


def wants_qr(fit):
    fit._needs_qr = True


@pytest.mark.parametrize(
    ("quirk", "options"),
    [
        (last_bit, {}),
        (last_bit, {"sums": "plain"}),
        (last_bit, {"fail_at": 2}),
        (ends_early, {"fail_at": 1}),
        (goes_on, {}),
        (wants_qr, {}),
    ],
)
def test_a_rank_that_decides_otherwise_changes_no_byte(
    redis_url, monkeypatch, rounds, quirk, options
):
    run = runner(redis_url)
    expected = run("glm", LOGISTIC, PARTS, sums=options.get("sums", "auto")).document
    update = GlmFit._update

    def unlike(fit, *args):
        is_done = update(fit, *args)
        if fit.likelihood.task.rank == 2:
            quirk(fit)
        return is_done

    monkeypatch.setattr(GlmFit, "_update", unlike)
    assert run("glm", LOGISTIC, PARTS, **options).document == expected
    assert "a broadcast" in rounds


def test_a_fit_resumes_after_its_last_pass(redis_url):
    run = runner(redis_url)
    whole = run("glm", LOGISTIC, PARTS)
    assert run("glm", LOGISTIC, PARTS, fail_at=whole["iterations"] + 1).document == whole.document
