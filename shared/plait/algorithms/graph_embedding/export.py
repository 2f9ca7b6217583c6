"""Writes the embedding's three files, a run of nodes at a time."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.algorithms.graph_embedding.line import Line
from plait.task import Task

_log = logging.getLogger(__name__)

_RUN_CELLS = 1 << 18


def _words(ids: pl.Series) -> pl.Series:
    """The ids as single words, which is all that word2vec's format has room for."""
    if not len(spaced := ids.str.contains(r"[ \t]").arg_true()):
        return ids
    _log.warning("embeddings.txt has `_` for the spaces in %d ids; ids.txt has them", len(spaced))
    words = ids.gather(spaced).str.replace_all(r"[ \t]", "_").to_list()
    taken = set(ids.filter(ids.str.contains("_", literal=True)))
    for at, word in enumerate(words):
        while word in taken:
            word += "_"
        taken.add(word)
        words[at] = word
    return ids.clone().scatter(spaced, words)


def _join(halves: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    if len(halves) == 1:
        return halves[0]
    # The orders' vectors differ in length, and neither should outweigh the other.
    lengths = (np.linalg.norm(half.astype(np.float64), axis=1, keepdims=True) for half in halves)
    units = [half / np.maximum(n, 1e-300) for half, n in zip(halves, lengths, strict=True)]
    return np.hstack(units).astype(np.float32)


def export(task: Task, ids: pl.Series, lines: Sequence[Line]) -> None:
    """Line i of ids.txt is the node of row i of embeddings.npy."""
    nodes, dim = len(ids), sum(line.matrix.shape[1] for line in lines)
    words, run = _words(ids), max(_RUN_CELLS // dim, 1)
    with (
        task.artifact("embeddings.txt") as text,
        task.artifact("embeddings.npy") as array,
        task.artifact("ids.txt") as names,
    ):
        text.write(f"{nodes} {dim}\n".encode())
        header = {"descr": "<f4", "fortran_order": False, "shape": (nodes, dim)}
        np.lib.format.write_array_header_1_0(array, header)
        runs = (line.vectors(run) for line in lines)
        for start, *halves in zip(range(0, nodes, run), *runs, strict=True):
            vectors = _join(halves)
            array.write(vectors.astype("<f4").tobytes())
            names.write(f"{ids[start : start + run].str.join(chr(10)).item()}\n".encode())
            table = pl.from_numpy(vectors, orient="row").insert_column(
                0, words[start : start + run]
            )
            rows = table.write_csv(separator=" ", include_header=False, quote_style="never")
            text.write(rows.encode())
            task.report(nodes_written=start + len(vectors))
