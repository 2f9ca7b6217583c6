"""A part's rows as dicts, in any order, without holding them in memory."""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np

from plait.arrays import Mask

Record = dict[str, Any]


class Records(Sequence[Record]):
    """Rows that are parsed when they are asked for.

    They wait in a temporary file without a name. Unlike the part's own, it can be read from any
    position even if that is compressed, and cannot change.
    """

    def __init__(self, rows: Iterable[Record], kept: Mask, place: Callable[[int], str]) -> None:
        self._rows, self._place = np.flatnonzero(kept), place
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        for row in rows:
            self._ends.append(self._ends[-1] + self._file.write(json.dumps(row).encode()))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        # `pread` moves no shared position, so a DataLoader's forked workers may all read at once.
        start, stop = self._ends[at : at + 2]
        return dict(json.loads(os.pread(self._file.fileno(), stop - start, start)))

    def place(self, index: int) -> str:
        """The site, file and line of a record, for a message."""
        return self._place(int(self._rows[index]))


def allowed_keys(record: Record, allows: Callable[[str], bool], prefix: str = "") -> Record:
    """The record without the keys that a policy hides. A nested key is called `outer.inner`."""
    return {
        key: allowed_keys(value, allows, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in record.items()
        if isinstance(value, dict) or allows(prefix + key)
    }
