"""The jobs that a site has been asked to approve, and its decisions.

A decision belongs to the digest of a job's terms, never to its id, which the coordinator chooses.
So it covers a resumed job too, and no job that differs in what it computes.
"""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from plait.api.work import Review
from plait.errors import InputError
from plait_worker.site_database import SiteDatabase

RequestState = Literal["waiting", "approved", "rejected", "withdrawn"]
SHORT_DIGEST = 16


class Request(NamedTuple):
    """`note` is the site's own remark. A withdrawn request's job has ended without a decision."""

    review: Review
    digest: str
    note: str
    asked_at: float
    state: RequestState


class Approvals:
    """One site's requests and decisions."""

    def __init__(self, database: SiteDatabase) -> None:
        self._database, self.site = database, database.site

    def ask(self, review: Review, note: str = "") -> None:
        """List a job for the site to decide on."""
        with self._database.transaction() as db:
            db.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, 0)"
                " ON CONFLICT (job, digest) DO UPDATE SET is_withdrawn = 0",
                (review.job, review.terms.digest(), review.model_dump_json(), note, time.time()),
            )

    def withdraw(self, review: Review) -> None:
        with self._database.transaction() as db:
            db.execute(
                "UPDATE requests SET is_withdrawn = 1 WHERE job = ? AND digest = ?",
                (review.job, review.terms.digest()),
            )

    def decisions(self, digests: Iterable[str]) -> list[bool | None]:
        """Whether each digest is approved, or None if the site has not decided."""
        query = "SELECT is_approved FROM decisions WHERE digest = ?"
        with self._database.transaction(write=False) as db:
            rows = [db.execute(query, (digest,)).fetchone() for digest in digests]
        return [None if row is None else bool(row[0]) for row in rows]

    def decide(self, digest: str, is_approved: bool) -> None:
        """Replaces an earlier decision."""
        with self._database.transaction() as db:
            db.execute(
                "REPLACE INTO decisions VALUES (?, ?, ?)", (digest, is_approved, time.time())
            )

    def requests(self) -> list[Request]:
        """All that the site has been asked, oldest first."""
        with self._database.transaction(write=False) as db:
            rows = db.execute(
                """SELECT review, digest, note, asked_at, CASE
                    WHEN is_approved THEN 'approved' WHEN NOT is_approved THEN 'rejected'
                    WHEN is_withdrawn THEN 'withdrawn' ELSE 'waiting' END
                FROM requests LEFT JOIN decisions USING (digest) ORDER BY asked_at"""
            ).fetchall()
        return [Request(Review.model_validate_json(review), *rest) for review, *rest in rows]

    def find(self, id: str) -> Request | None:
        """The request with this digest, whole or as `plait approvals` shows it, or this job id."""
        requests = self.requests()
        found = [each for each in requests if id in (each.digest, each.digest[:SHORT_DIGEST])]
        found = found or [each for each in requests if each.review.job == id]
        # Otherwise a coordinator could swap a job between the site's reading it and saying yes.
        if len({each.digest for each in found}) > 1:
            raise InputError(
                f"site {self.site!r} was sent different jobs under the id {id!r}; "
                "read them with `plait approvals --all`, and give the digest in place of the id"
            )
        return found[-1] if found else None
