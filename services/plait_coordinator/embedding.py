"""Looks up nodes in an embedding's files, a block at a time, so neither is ever whole in memory."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 20


class Embedding:
    """Line i of `ids` names row i of `vectors`. Raises ValueError if they do not match."""

    def __init__(self, ids: Path, vectors: Path) -> None:
        self._ids, self._path = ids, vectors
        with vectors.open("rb") as file:
            np.lib.format.read_magic(file)
            shape, is_fortran, self._dtype = np.lib.format.read_array_header_1_0(file)
            self._start = file.tell()
        if len(shape) != 2 or not all(shape) or is_fortran or self._dtype.kind != "f":
            raise ValueError("the vectors are not rows of floats")
        self._count, self._dim = shape
        self._row_bytes = self._dim * self._dtype.itemsize
        if vectors.stat().st_size != self._start + self._count * self._row_bytes:
            raise ValueError("the vectors are cut short")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Blocks of whole lines, each with the row number of its first line."""
        row = 0
        with self._ids.open("rb") as file:
            while block := file.read(_BLOCK_BYTES) + file.readline():
                yield row, block
                row += block.count(b"\n")

    def find(self, node: str) -> int | None:
        if "\n" in node:
            return None
        line = b"\n%b\n" % node.encode(errors="surrogatepass")
        for row, block in self._lines():
            if (at := (b"\n" + block).find(line)) >= 0:
                return row + block.count(b"\n", 0, at)
        return None

    def names(self, rows: Collection[int]) -> dict[int, str]:
        found: dict[int, str] = {}
        for first, block in self._lines():
            stop = first + block.count(b"\n")
            if inside := [row for row in rows if first <= row < stop]:
                lines = block.split(b"\n")
                found |= {row: lines[row - first].decode() for row in inside}
        if len(found) < len(rows):
            raise ValueError("there are more vectors than ids")
        return found

    def vectors(self, row: int, count: int = 1) -> NDArray[Any]:
        if row >= self._count:
            raise ValueError("there are more ids than vectors")
        offset = self._start + row * self._row_bytes
        cells = np.fromfile(self._path, self._dtype, count * self._dim, offset=offset)
        if not np.isfinite(cells).all():
            raise ValueError("a vector is not finite")
        return cells.reshape(-1, self._dim).astype(np.float64)

    def nearest(self, row: int, k: int) -> list[tuple[str, float]]:
        """The `k` other nodes of the highest cosine, best first. Ties go by the files' order."""
        query, step = _unit_vectors(self.vectors(row))[0], max(_BLOCK_BYTES // self._row_bytes, 1)
        runs = range(0, self._count, step)
        cosines = np.concatenate(
            [(_unit_vectors(self.vectors(at, step)) * query).sum(1) for at in runs]
        )
        cosines = cosines.clip(-1, 1)
        best = [int(at) for at in np.argsort(-cosines, kind="stable")[: k + 1] if at != row][:k]
        names = self.names(best)
        return [(names[at], float(cosines[at])) for at in best]


def _unit_vectors(vectors: NDArray[Any]) -> NDArray[Any]:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1)[:, None])
