"""Values are planted in a guarded site's files, and every byte that leaves it is searched."""

import json
import struct
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from plait.task import load_algorithms
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster
from tests.support.proxy import CuttingProxy

pytestmark = [pytest.mark.slow, pytest.mark.smoke]

WORD, NUMBER = "Quixotic", 7.654321987
MARKERS = [WORD.encode(), WORD.lower().encode(), b"7.65432", b"765432"]
MARKERS += [struct.pack(form, NUMBER) for form in ("<d", ">d", "<f", ">f")]
NUMBERS = ["x", "z"]
COMPARED = {"by": "y", "compare": True, "medians": ["x"]}

# For each algorithm, params that run on sound data and params that a guarded site refuses.
RUNS = {
    "inspect": ([{}], []),
    "describe": (
        [{}, {"by": "site"}, {"by": "ward", "categorical": ["x"]}, {"by": "name"}, COMPARED],
        [],
    ),
    "glm": (
        [
            {"formula": "y ~ x + z", "family": "binomial"},
            {"formula": "x ~ z"},
            {"formula": "y ~ ns(x, df=2)", "se": "HC3", "by": "site", "tests": "lr"},
        ],
        [
            {"formula": "y ~ ward"},
            {"formula": "y ~ C(x)"},
            {"formula": "z ~ log(7 - x)"},
            {"formula": "y ~ z", "by": "ward"},
        ],
    ),
    "cox": (
        [{"formula": "Surv(abs(x), y) ~ x + z + strata(file)"}],
        [{"formula": "Surv(7 - x, y) ~ z"}, {"formula": "Surv(abs(z), y) ~ x + ward"}],
    ),
    "kaplan_meier": (
        [{"time": "abs(x)", "event": "x > 0", "by": "file"}],
        [{"time": "abs(x)", "event": "x > 7"}, {"time": "abs(x)", "event": "y", "by": "ward"}],
    ),
    "mixed": (
        [],
        [{"formula": "x ~ z + (1 | name)"}, {"formula": "z ~ x + (1 | ward)"}],
    ),
    "linalg": (
        [{"op": op, "columns": NUMBERS} for op in ("sum", "cov", "tsmm")]
        + [{"op": "mmchain", "columns": NUMBERS, "operand": [1, 0]}],
        [{"op": "max", "columns": NUMBERS}, {"op": "sum", "columns": ["x"], "where": "x > 7"}],
    ),
    "kmeans": (
        [{"k": 3, "columns": NUMBERS}, {"k": 2, "columns": ["x"], "init": [[0], [8]]}],
        [{"k": 2, "columns": NUMBERS, "init": "k-means++"}],
    ),
    "pca": ([{"columns": NUMBERS}], [{"columns": ["name"]}]),
    "linear": (
        [
            {"label": "y", "features": NUMBERS, "penalty": 0.1, "l1_ratio": 0.5},
            {"label": "y", "features": NUMBERS, "solver": "sgd", "batch_size": 40, "max_iter": 4},
        ],
        [{"loss": "softmax", "label": "ward", "features": NUMBERS}],
    ),
    "evaluate": ([{}, {"calibration": 3}], [{"where": "x > 7"}]),
    "trees": ([], [{"label": "y"}]),
    "mlp": ([], [{"label": "y", "features": NUMBERS}]),
    "finetune": ([], [{"model": "m", "task": "causal_lm", "text": "name"}]),
    "graph_embedding": ([], [{"dim": 2}]),
}


class Recorder(CuttingProxy):
    """Keeps what each connection sends."""

    def __init__(self, url):
        super().__init__(url, lambda sent: self.streams[threading.get_ident()].extend(sent))
        self.streams = defaultdict(bytearray)


def plant(folder):
    for name, rows in (("sound", 60), ("long", 600)):
        rng = np.random.default_rng(rows)
        table = pd.DataFrame(rng.normal(size=(rows, 2)).round(3), columns=NUMBERS)
        table["y"] = (rng.logistic(size=rows) < table.z).astype(int)
        table["ward"], table["name"] = rng.choice(["a", "b"], rows), [f"p{n}" for n in range(rows)]
        table.loc[17, ["x", "ward", "name"]] = NUMBER, WORD, WORD
        table.assign(file=name).to_csv(folder / f"{name}.csv", index=False)
    sound = (folder / "sound.csv").read_text()
    for name, line in {
        "word": f"{WORD},1,1,a,b,c",
        "ragged": f"{NUMBER},{WORD},1,a,b,{WORD},{WORD}",
        "quote": f'1,1,1,"{WORD},b',
    }.items():
        (folder / f"{name}.csv").write_text(f"{sound}{line}\n")
    (folder / "few.csv").write_text(f"x,z,y,ward,name\n{NUMBER},1,1,{WORD},{WORD}\n")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    (data := folder / "data").mkdir()
    plant(data)
    with (
        LocalRedis() as redis,
        Cluster(folder, redis.url, lease=30) as cluster,
        Recorder(cluster.url) as front,
        Recorder(redis.url) as wire,
    ):

        def add_worker(site, policy):
            routes = {"url": front.url, "redis_url": wire.url}
            cluster.add_worker(site, data, wait=False, policy=policy, slots=4, **routes)

        for policy in ("guarded", "open"):
            add_worker(policy, policy)
        cluster.wait_for_workers()

        def submit(algorithm, params, *paths, site="guarded", **read):
            parts = [{"site": site, "path": name} for name in ("sound.csv", *paths)]
            job = {"algorithm": algorithm, "params": params, "checkpoint_seconds": 0}
            return cluster.client.submit(job | {"dataset": {"parts": parts, "read": read}})

        def found():
            """The markers in what has been sent since the last look, by way."""
            ways = {"coordinator": front.streams, "redis": wire.streams}
            sent = {way: b"".join(list(streams.values())) for way, streams in ways.items()}
            for streams in ways.values():
                streams.clear()
            return {way for way in ways for marker in MARKERS if marker in sent[way]}

        yield SimpleNamespace(cluster=cluster, add_worker=add_worker, submit=submit, found=found)


def test_every_built_in_algorithm_has_its_runs():
    assert {name for name, known in load_algorithms().items() if known.builtin} == set(RUNS)


@pytest.mark.parametrize("algorithm", RUNS)
def test_no_marker_leaves_a_guarded_site(watched, algorithm):
    passing, refused = RUNS[algorithm]
    extra = {}
    if algorithm == "evaluate":
        model = watched.submit("glm", RUNS["glm"][0][0])
        extra = {"model": model.wait(60).id}
    sound = [watched.submit(algorithm, params | extra, "long.csv") for params in passing]
    failing = [watched.submit(algorithm, params | extra) for params in refused]
    params = (passing + refused)[0] | extra
    # A word among numbers is a finding of `inspect`, and an error to the others.
    (sound if algorithm == "inspect" else failing).append(
        watched.submit(algorithm, params, "word.csv")
    )
    failing += [
        watched.submit(algorithm, params, "ragged.csv"),
        watched.submit(algorithm, params, "quote.csv"),
        watched.submit(algorithm, params, "few.csv"),
        watched.submit(algorithm, params, header=True, skip_rows=18),
    ]
    assert [str(job.wait(100).error) for job in sound] == ["None"] * len(sound)
    assert [job.wait(100).state for job in failing] == ["failed"] * len(failing)
    assert watched.found() == set()
    cluster = watched.cluster
    records = [cluster.folder / "coordinator.log", *cluster.state.glob("plait.db*")]
    kept = b"".join(path.read_bytes() for path in records)
    assert [marker for marker in MARKERS if marker in kept] == []


def test_no_marker_leaves_in_trees_over_three_guarded_sites(watched):
    sites = ("guarded", "second", "third")
    for site in sites[1:]:
        watched.add_worker(site, "guarded")
    watched.cluster.wait_for_workers()
    parts = [{"site": site, "path": "sound.csv"} for site in sites]
    job = {"algorithm": "trees", "params": {"label": "y", "rounds": 5}, "checkpoint_seconds": 0}
    watched.found()
    assert (
        watched.cluster.client.submit(job | {"dataset": {"parts": parts}}).result(100)["n"] == 180
    )
    assert watched.found() == set()


def test_no_id_of_a_cluster_leaves(watched):
    job = watched.submit("glm", {"formula": "y ~ z", "cluster": "name"})
    assert job.result(60)["clusters"] == job.result()["n"]
    assert watched.found() == set()


def test_no_id_of_a_random_intercept_leaves(watched):
    job = watched.submit("mixed", {"formula": "y ~ x + (1 | name)", "family": "poisson"})
    assert job.result(60)["n_groups"] == job.result()["n"]
    assert watched.found() == set()


def test_the_digest_of_too_few_rows_stays_at_the_site(watched):
    job = watched.submit("inspect", {}, "few.csv")
    assert "min_rows" in job.wait(60).error.message
    assert job.manifest()["tasks"][1]["fingerprint"] is None


@pytest.mark.parametrize("algorithm", ["glm", "kmeans", "linear"])
def test_a_checkpoint_does_not_grow_with_the_rows_of_its_part(watched, algorithm):
    """Rank 2 has ten times the rows of rank 1, so a value for each row would show."""
    for params in RUNS[algorithm][0]:
        job = watched.submit(algorithm, params, "sound.csv", "long.csv")
        job.result(60)
        log = watched.cluster.workers[0].log.read_text().splitlines()
        ended = [json.loads(line.partition(" audit ")[2]) for line in log if '"ended"' in line]
        sent = {e["rank"]: e["bytes_to_coordinator"] for e in ended if e["job"] == job.id}
        assert sent[2]["checkpoints"] - sent[1]["checkpoints"] < 540


def test_the_same_search_finds_the_markers_that_an_open_site_lets_out(watched):
    for column in ("x", "ward"):
        watched.found()
        watched.submit("describe", {"columns": [column]}, site="open").result(60)
        assert "coordinator" in watched.found()
    watched.submit("linalg", {"op": "max", "columns": ["x"]}, "long.csv", site="open").result(60)
    assert watched.found() == {"coordinator", "redis"}
