"""A test's side of the gates at which the algorithms of `tests.support.trials` stand still."""

import psutil

from tests.support.cluster import eventually


class Gate:
    """Holds the first task of `rank` that comes to `moment`, at or after `step`."""

    def __init__(self, folder, rank, moment, step=0):
        self._file = folder / f"{moment}-{rank}-{step}.gate"
        self._file.touch()
        self.spec = {"file": str(self._file), "rank": rank, "moment": moment, "step": step}

    def reached(self):
        """Wait for the task, and give its process."""
        note = self._file.with_suffix(".pid")
        eventually(note.exists, f"a task to come to {self._file.stem}")
        return psutil.Process(int(note.read_text()))

    def open(self):
        self._file.unlink(missing_ok=True)
