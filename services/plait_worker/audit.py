"""The site's own record of each task: who asked for what, what it read and how much left.

An entry is a line of JSON. It goes to the worker's log and, if there is one, to a file that is only
ever appended to. A task starts only once its first entry is on disk.
"""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from plait.api.work import Assignment, Outcome
from plait.errors import InputError
from plait_worker.messages import Usage

log = logging.getLogger(__name__)


class AuditLog:
    """The file is opened for each entry, so it may be rotated at any time."""

    def __init__(self, site: str, path: Path | None) -> None:
        self._site, self._path = site, path and Path(path)
        self._append("")

    def started(self, work: Assignment) -> None:
        part = work.part and work.part.model_dump(mode="json", exclude_none=True)
        self._write("started", work, params=work.params, part=part)

    def ended(self, work: Assignment, outcome: Outcome, usage: Usage) -> None:
        try:
            self._write(
                "ended", work, ending=outcome.ending, message=outcome.message, **usage.model_dump()
            )
        except InputError as error:  # The next task's first entry stops the worker.
            log.error("%s", error)

    def _write(self, event: str, work: Assignment, **details: Any) -> None:
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": event,
            "site": self._site,
            **work.task._asdict(),
            "submitted_by": work.submitted_by,
            "algorithm": work.algorithm,
        }
        line = json.dumps(entry | details)
        log.info("audit %s", line)
        self._append(f"{line}\n")

    def _append(self, text: str) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._path, "ab", opener=_private) as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"cannot write the audit log {self._path}: {error.strerror}") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
