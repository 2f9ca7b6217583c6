"""Sets of rows, and by how many rows or people two of them differ. Nothing here does I/O.

A row is known by its *tag*, a keyed 64-bit hash of its text. So it is the same row whatever path,
share or read options led to it, and wherever it stands in its file. Equal rows have equal tags, and
count as often as they occur.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.arrays import Mask

Tags = NDArray[np.uint64]


def tag_texts(texts: Iterable[pl.Series], salt: bytes) -> Tags:
    """A tag for each text. It leaves out what depends on a separator, quotes or an encoding."""
    tags = bytearray()
    for batch in texts:
        words = batch.fill_null("").str.replace_all(r"[^0-9A-Za-z-]+", " ").str.strip_chars()
        for text in words.cast(pl.Binary):
            tags += hashlib.blake2b(salt + text, digest_size=8).digest()
    return np.frombuffer(tags, "<u8")


def tag_people(ids: pl.Series, salt: bytes) -> Tags:
    """A tag for each row's person. Rows without an id are one person."""
    encoded = ids.fill_null("").cast(pl.Binary)
    digests = (hashlib.blake2b(salt + id, digest_size=8).digest() for id in encoded)
    return np.frombuffer(b"".join(digests), "<u8")


@dataclass(frozen=True)
class RowSet:
    """Rows in the order of their tags, with each one's person if people are counted.

    `present` marks, for some columns, the rows that have a value there. None stands for all.
    """

    rows: Tags
    people: Tags | None = None
    present: Mapping[str, Mask | None] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Tags, people: Tags | None, present: Mapping[str, Mask | None]) -> "RowSet":
        order = np.argsort(rows, kind="stable")
        masks = {n: None if m is None or m.all() else m[order] for n, m in present.items()}
        return cls(rows[order], None if people is None else people[order], masks)

    @classmethod
    def joined(cls, parts: Sequence["RowSet"]) -> "RowSet":
        def filled(part: RowSet, name: str) -> Mask:
            mask = part.present.get(name)
            return np.ones(len(part.rows), bool) if mask is None else mask

        names = dict.fromkeys(name for part in parts for name in part.present)
        people = [part.people for part in parts if part.people is not None]
        return cls.of(
            np.concatenate([part.rows for part in parts]),
            np.concatenate(people) if len(people) == len(parts) else None,
            {name: np.concatenate([filled(part, name) for part in parts]) for name in names},
        )

    def only(self, mask: Mask | None) -> "RowSet":
        if mask is None:
            return self
        return RowSet(self.rows[mask], None if self.people is None else self.people[mask])

    @property
    def size(self) -> int:
        """The number of people, or else of rows."""
        return len(self.rows if self.people is None else np.unique(self.people))

    def difference(self, other: "RowSet") -> int:
        """How many people, or else rows, have a row in one of the sets that the other lacks."""
        ours, theirs = self._numbered(), other._numbered()
        only_ours = ~np.isin(ours, theirs, assume_unique=True)
        only_theirs = ~np.isin(theirs, ours, assume_unique=True)
        if self.people is None or other.people is None:
            return self.only(only_ours).size + other.only(only_theirs).size
        return len(np.union1d(self.people[only_ours], other.people[only_theirs]))

    def pack(self) -> bytes:
        arrays = {"rows": self.rows, "people": self.people}
        arrays |= {f":{name}": mask for name, mask in self.present.items()}  # type: ignore[misc]
        names = np.array(list(arrays))
        stored = {str(at): array for at, array in enumerate(arrays.values()) if array is not None}
        np.savez(sink := io.BytesIO(), allow_pickle=False, names=names, **stored)
        return sink.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> "RowSet":
        with np.load(io.BytesIO(packed)) as stored:
            arrays = {str(name): stored.get(str(at)) for at, name in enumerate(stored["names"])}
        rows, people = arrays.pop("rows"), arrays.pop("people")
        return cls(rows, people, {name[1:]: mask for name, mask in arrays.items()})

    def _numbered(self) -> Tags:
        """The tags made distinct: the second of some equal rows gets 1 added, and so on."""
        repeats = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)
        return self.rows + repeats.astype(np.uint64)
