"""Rescales the trained vectors and writes the three files, a chunk of nodes at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.graph_embedding.line import LineModel

# Balancing hardly changes a direction whose mean square is below this.
_FLOOR = 1e-3
_log = logging.getLogger(__name__)

_CHUNK_CELLS = 1 << 18
_SAMPLE_BYTES = 8 << 20


def _power(symmetric: NDArray[Any], exponent: float) -> NDArray[Any]:
    values, vectors = np.linalg.eigh(symmetric)
    return np.asarray((vectors * np.maximum(values, _FLOOR**2) ** exponent) @ vectors.T)


def balancing_matrix(inputs: NDArray[Any], outputs: NDArray[Any]) -> NDArray[np.float32]:
    """The matrix that rescales second-order input vectors to the spread of the output vectors.

    The loss depends only on their products, so training can stretch one as it shrinks the other.
    With unlike parts, the direction that all inputs share grows until it dominates their cosines.
    So the inputs' widest direction is also limited to twice their next, in mean square.
    """
    first, second = (
        side.T @ side / len(side) + _FLOOR * np.eye(side.shape[1])
        for side in (inputs.astype(np.float64), outputs.astype(np.float64))
    )
    root, inverse = _power(first, 0.5), _power(first, -0.5)
    even = _power(inverse @ _power(root @ second @ root, 0.5) @ inverse, 0.5)
    squares, directions = np.linalg.eigh(even @ first @ even)
    if len(squares) > 1 and squares[-1] > 2 * squares[-2]:
        widest, shrink = directions[:, -1], np.sqrt(2 * squares[-2] / squares[-1])
        even -= (1 - shrink) * np.outer(even @ widest, widest)
    return even.astype(np.float32)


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


def _vectors(line: LineModel, chunk: int) -> Iterator[NDArray[np.float32]]:
    """The finished input vectors, for `chunk` nodes at a time."""
    matrix, order, transform = line.matrix, line.order, None
    rows, dim = matrix.shape
    if order == 2:
        stride = 2 * -(-rows * dim * 4 // (2 * _SAMPLE_BYTES))
        transform = balancing_matrix(*(matrix.pull(slice(side, None, stride)) for side in (0, 1)))
    for start in range(0, rows, chunk * order):
        inputs = matrix.pull(slice(start, start + chunk * order, order))
        yield inputs if transform is None else inputs @ transform


def export(task: Task, ids: pl.Series, lines: Sequence[LineModel]) -> None:
    """Line i of ids.txt is the node of row i of embeddings.npy."""
    nodes, dim = len(ids), sum(line.matrix.shape[1] for line in lines)
    words, chunk = _words(ids), max(_CHUNK_CELLS // dim, 1)
    with (
        task.artifact("embeddings.txt") as text,
        task.artifact("embeddings.npy") as array,
        task.artifact("ids.txt") as names,
    ):
        text.write(f"{nodes} {dim}\n".encode())
        header = {"descr": "<f4", "fortran_order": False, "shape": (nodes, dim)}
        np.lib.format.write_array_header_1_0(array, header)
        chunks = (_vectors(line, chunk) for line in lines)
        for start, *halves in zip(range(0, nodes, chunk), *chunks, strict=True):
            vectors = _join(halves)
            array.write(vectors.astype("<f4").tobytes())
            names.write(f"{ids[start : start + chunk].str.join(chr(10)).item()}\n".encode())
            table = pl.from_numpy(vectors, orient="row").insert_column(
                0, words[start : start + chunk]
            )
            rows = table.write_csv(separator=" ", include_header=False, quote_style="never")
            text.write(rows.encode())
            task.report(nodes_written=start + len(vectors))
