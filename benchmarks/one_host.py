"""`all_reduce`'s sums through shared memory, beside Gloo and Open MPI's own shared memory."""

from collections.abc import Iterator

from benchmarks.all_reduce import KIB, MIB, amount, medians
from benchmarks.figures import Figure
from benchmarks.peers import MPI_IN_SHARED_MEMORY

_OF_GLOOS_TIME = {4 * KIB: 0.25, MIB: 0.2, 64 * MIB: 0.5}


def figures() -> Iterator[Figure]:
    for size in (2, 4):
        median = medians(size, True, [MPI_IN_SHARED_MEMORY])
        for nbytes, of_gloo in _OF_GLOOS_TIME.items():
            name, ours = f"one host, {size} workers, {amount(nbytes)}", median["plait", nbytes]
            bounds = {"Gloo": of_gloo, MPI_IN_SHARED_MEMORY: 1 if nbytes == 64 * MIB else None}
            for peer, bound in bounds.items():
                yield Figure(name, ours, "ms", peer, median.get((peer, nbytes)), at_most=bound)
