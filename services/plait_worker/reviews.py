"""Answers the coordinator when it asks whether the site approves of a job.

An answer only lets the coordinator place the job. Each task checks the decision again for itself.
"""

import logging
import queue
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from plait.api.work import Review, Verdict
from plait.errors import InputError, PolicyError
from plait.policy import Policy
from plait_worker.approvals import Approvals

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class Reviews:
    """`verdicts` has the answers so far, and `on_verdict` is called when there is a new one."""

    def __init__(
        self, approvals: Approvals, policy: Policy, on_verdict: Callable[[], None]
    ) -> None:
        self.verdicts: list[Verdict] = []
        self._approvals, self._policy, self._on_verdict = approvals, policy, on_verdict
        self._updates: queue.SimpleQueue[list[Review]] = queue.SimpleQueue()
        self._asked: dict[tuple[str, str], Review] = {}

    def update(self, reviews: list[Review]) -> None:
        """Take the coordinator's whole list of the jobs that wait for this site."""
        self._updates.put(reviews)

    def watch(self) -> NoReturn:
        """List new jobs for `plait approvals`, and look out for decisions on them."""
        reviews: dict[tuple[str, str], Review] = {}
        while True:
            with suppress(queue.Empty):
                listed = self._updates.get(timeout=_POLL_SECONDS if reviews else None)
                reviews = {(review.job, review.terms.digest()): review for review in listed}
            try:
                verdicts = self._judge(reviews)
            except InputError as error:
                log.error("%s", error)
                verdicts = [Verdict(job=job, refusal=str(error)) for job, _ in reviews]
            before, self.verdicts = self.verdicts, verdicts
            if verdicts and verdicts != before:
                self._on_verdict()

    def _judge(self, reviews: dict[tuple[str, str], Review]) -> list[Verdict]:
        site, verdicts = self._approvals.site, []
        for key in self._asked.keys() - reviews.keys():
            self._approvals.withdraw(self._asked.pop(key))
        decisions = self._approvals.decisions(digest for _, digest in reviews)
        for (key, review), decision in zip(reviews.items(), decisions, strict=True):
            try:
                self._policy.check_analyst(site, review.submitted_by)
                if key not in self._asked:
                    self._approvals.ask(review)
                    self._asked[key] = review
                    if decision is None:
                        log.info("job %r waits for approval; see `plait approvals`", review.job)
                if decision is not None:
                    self._policy.check_approval(site, decision)
                    verdicts.append(Verdict(job=review.job))
            except PolicyError as error:
                verdicts.append(Verdict(job=review.job, refusal=str(error)))
        return verdicts
