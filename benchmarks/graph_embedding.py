"""`graph_embedding` from submit to result, beside gensim's skip-gram on the same edges.

gensim gets each edge as a sentence of two words, which is two samples, and only its training is
timed. Both take the same number of samples on two cores.
"""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl
from gensim.models import Word2Vec

from benchmarks.figures import Figure
from benchmarks.jobs import SITES, timed, two_sites

SAMPLES, DIM, NEGATIVES = 20_000_000, 128, 5


def write_power_law(path: Path, nodes: int, edges: int) -> None:
    """Every node is a source once; all other ends fall on nodes by a power law of exponent 2.5."""
    rng = np.random.default_rng(0)
    ends = (nodes * rng.random((2, edges)) ** 3).astype(np.int64)
    ends[0, :nodes] = np.arange(nodes)
    ends = rng.permutation(nodes)[ends[:, rng.permutation(edges)]]
    pl.DataFrame({"u": ends[0], "v": ends[1]}).write_csv(path, separator=" ", include_header=False)


def _gensim_rate(path: Path) -> float:
    sentences = [line.split() for line in path.read_text().splitlines()]
    model = Word2Vec(
        vector_size=DIM, sg=1, negative=NEGATIVES, window=1, sample=0, min_count=1, workers=2
    )
    model.build_vocab(sentences)
    start, epochs = perf_counter(), math.ceil(SAMPLES / (2 * len(sentences)))
    samples, _ = model.train(sentences, total_examples=len(sentences), epochs=epochs)
    return samples / (perf_counter() - start)


def figures() -> Iterator[Figure]:
    with two_sites() as cluster:
        path, name = cluster.folder / "edges.txt", "BlogCatalog"
        real = Path(os.environ.get("PLAIT_BENCH_DATA", ""), "blogcatalog", "edges.txt")
        if real.is_file():
            shutil.copy(real, path)
        else:
            write_power_law(path, 10_312, 333_983)
            name = "a power-law graph of BlogCatalog's size"
        lines = path.read_text().splitlines(keepends=True)
        for at, site in enumerate(SITES):
            own = lines[at * len(lines) // 2 : (at + 1) * len(lines) // 2]
            (cluster.folder / f"{site}.txt").write_text("".join(own))
        dataset = {"parts": [{"site": site, "path": f"{site}.txt"} for site in SITES]}
        job = {"algorithm": "graph_embedding", "dataset": dataset}
        params = {"order": 2, "dim": DIM, "negatives": NEGATIVES}
        timed(cluster, job | {"params": params | {"samples": 100}})  # as a worker does once idle
        seconds, _ = timed(cluster, job | {"params": params | {"samples": SAMPLES}})
        ours, theirs = SAMPLES / seconds / 1e6, _gensim_rate(path) / 1e6
    title = f"graph_embedding on {name}, 2 workers, submit to result"
    yield Figure(title, ours, "million samples/s", "gensim", theirs, at_least=4)
