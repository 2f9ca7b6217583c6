"""Warnings about a job's dataset: data that is listed twice, and row counts that have changed."""

import posixpath
from collections.abc import Iterator

from plait.api.schemas import Dataset
from plait.api.work import Start
from plait.spec.job import PartSpec
from plait_coordinator.store.jobs import Submission

_MAX_WARNINGS = 10


def repeated_parts(submission: Submission) -> list[str]:
    """The parts whose paths alone show that they are the same."""
    first: dict[tuple[str | None, ...], PartSpec] = {}
    warnings = []
    for part in submission.dataset.parts if submission.dataset else ():
        if (key := (*_place(part), part.read.sheet, part.read.table)) in first:
            warnings.append(_twice(first[key], part))
        first.setdefault(key, part)
    return list(dict.fromkeys(warnings))[:_MAX_WARNINGS]


class PartReports:
    """Compares what a job's tasks say of their parts as they start.

    Only a site can tell that a link, a folder or a glob leads to a file that another part has too.
    """

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._owners: dict[tuple[str, str], PartSpec] = {}
        self._rows: dict[int, int] = {}
        self._given: set[str] = set()

    def add(self, rank: int, start: Start) -> Iterator[str]:
        """The warnings that this task's report adds."""
        if self._submission.dataset is None:
            return
        for warning in (*self._overlaps(rank, start), *self._changed_rows(rank, start)):
            if len(self._given) < _MAX_WARNINGS:
                self._given.add(warning)
                yield warning

    def _overlaps(self, rank: int, start: Start) -> Iterator[str]:
        part, _ = self._submission.shares[rank]
        owners = (self._owners.setdefault((part.site, file), part) for file in start.file_ids)
        for other in {owner.location: owner for owner in owners}.values():
            if _place(other) != _place(part):
                yield _twice(*sorted((other, part), key=lambda each: each.location))

    def _changed_rows(self, rank: int, start: Start) -> Iterator[str]:
        part, _ = self._submission.shares[rank]
        before = self._submission.registered_rows.get(part.site, {}).get(part.location)
        if before is None or start.rows is None:
            return
        self._rows[rank] = start.rows
        shares = enumerate(self._submission.shares)
        ranks = [
            at
            for at, (other, _) in shares
            if (other.site, other.location) == (part.site, part.location)
        ]
        if (
            self._rows.keys() >= set(ranks)
            and (now := sum(self._rows[at] for at in ranks)) != before
        ):
            yield (
                f"{part.location!r} at site {part.site!r} has {now:,} rows, and had {before:,} "
                f"when the dataset {self._submission.spec.dataset!r} was registered; "
                "if that is as it should be, register it again"
            )


def registered_rows(dataset: Dataset) -> dict[str, dict[str, int]]:
    """The rows that the inspection found, by site and path."""
    found: dict[str, dict[str, int]] = {}
    for part in dataset.parts or ():
        if "path" in part and part.get("rows") is not None:
            rows = found.setdefault(part["site"], {})
            rows[part["path"]] = rows.get(part["path"], 0) + part["rows"]
    return found


def _place(part: PartSpec) -> tuple[str, str]:
    return part.site, posixpath.normpath(part.location)


def _twice(first: PartSpec, second: PartSpec) -> str:
    paths = " and ".join(dict.fromkeys([repr(first.location), repr(second.location)]))
    return (
        f"the same data is listed twice at site {first.site!r}, as {paths}; "
        "rows that both parts read count twice"
    )
