"""Cutting an operand into the slices of a sliced broadcast: in threads, and one after another."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from timeit import timeit

import numpy as np
from scipy import sparse

from benchmarks.figures import Figure
from plait.federation.matrix.slicing import encode_slices
from plait.spec.maps import FederationMap

ROWS, SITES, REPEATS = 1_000_000, 8, 9


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    layout = FederationMap.split(0, [ROWS // SITES] * SITES, 1, [f"s{n}" for n in range(SITES)])
    operands = {
        "dense 64 x 1,000,000": rng.random((64, ROWS)),
        "sparse 1,000 x 1,000,000 at 1%": sparse.random_array(
            (1000, ROWS), density=0.01, format="csr", rng=rng
        ),
    }
    for name, operand in operands.items():
        cut = partial(encode_slices, operand, layout, 0, True)
        pairs = [
            (timeit(cut, number=1), timeit(partial(cut, threads=1), number=1))
            for _ in range(REPEATS)
        ]
        parallel, serial = (1000 * median(times) for times in zip(*pairs, strict=True))
        yield Figure(
            f"slicing {name} for {SITES} sites", parallel, "ms", "serial", serial, at_most=1
        )
