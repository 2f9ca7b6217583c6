"""How long the command takes from a cold start: no process of Plait's is running before it."""

import subprocess
from collections.abc import Iterator
from statistics import median
from time import perf_counter

from benchmarks.figures import Figure
from tests.support.command import PENGUINS, PLAIT, environment


def _seconds(*arguments: str) -> float:
    start = perf_counter()
    subprocess.run([*PLAIT, *arguments], env=environment(), capture_output=True, check=True)
    return perf_counter() - start


def figures() -> Iterator[Figure]:
    helping = median(_seconds("--help") for _ in range(9))
    yield Figure("`plait --help`, median of 9", helping, "s", at_most=0.3)
    demo = median(_seconds("run", str(PENGUINS / "job.yaml"), "--local") for _ in range(5))
    yield Figure("`plait run --local` on the demo, median of 5", demo, "s", at_most=4)
