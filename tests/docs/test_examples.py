"""Every page, followed from top to bottom. A new page joins by itself."""

import gzip
import json

import polars as pl
import pytest

from plait.transport.server import free_port
from tests.docs.elsewhere import to_follow
from tests.docs.pages import PAGES
from tests.docs.reader import Reader
from tests.support.servers import Certificates, tls_redis
from tests.support.survival import assert_is_the_studys_fit

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


def pages(*names):
    return [f"docs/{name}.md" for name in names]


LIBRARY = pages("groups", "matrices", "parameter-server", "tails")
# These are followed by a test of their own: below, in the cluster's fixture, or in tests/torch.
APART = pages("algorithms", "data-files", "deployment", "graph-embedding", "pytorch", "study")
APART += pages("finetune", "strict")
OTHERS = [page for page in PAGES if to_follow(page) and page not in LIBRARY + APART]


@pytest.fixture
def reader(tmp_path, redis_url):
    with Reader(tmp_path, redis_url) as reader:
        yield reader


@pytest.fixture(scope="module")
def reader_with_a_cluster(tmp_path_factory, redis_url):
    with Reader(tmp_path_factory.mktemp("cluster"), redis_url) as reader:
        reader.follow(to_follow("docs/algorithms.md"))
        yield reader


@pytest.mark.parametrize("page", LIBRARY)
def test_a_page_on_the_library_needs_only_redis(reader, page):
    reader.follow(to_follow(page))


def test_the_study_gives_the_pooled_fit(reader):
    port = free_port()
    reader.stand_ins |= {"--port 6390": f"--port {port}", ":6390": f":{port}"}

    reader.follow(to_follow("docs/study.md"))

    model = json.loads((reader.clone / "study/results/cox/model.json").read_text())
    assert_is_the_studys_fit(model["result"])


def test_strict_sites_approve_one_job_and_refuse_another(reader):
    reader.follow(to_follow("docs/strict.md"))


def test_a_site_is_enrolled_over_tls(reader):
    recipe, *steps = to_follow("docs/deployment.md")
    reader.stand_ins["DNS:plait.example.org"] = "IP:127.0.0.1"
    reader.follow([recipe])
    made = Certificates(*(reader.clone / f"{name}.pem" for name in ("ca", "cert", "key")))
    with tls_redis(made) as url:
        reader.stand_ins |= {
            "rediss://:PASSWORD@redis.example.org:6379": url,
            "plait.example.org": "127.0.0.1",
            "0.0.0.0": "127.0.0.1",
        }
        reader.follow(steps)
        ready = reader.terminal.paste("curl -fsS --cacert ca.pem $PLAIT_URL/readyz")
        assert not ready.failures, ready.err


def test_files_of_three_kinds_make_one_dataset(reader):
    for folder in ("exports", "warehouse/visits"):
        (reader.clone / folder).mkdir(parents=True)
    (reader.clone / "patients.csv").write_text("age,chol\n61,6.2\n?,5.1\n58,4.9\n")
    for month in ("01", "02"):
        export = gzip.compress(b"Age;Chol\n47;5,5\n52;6,0\n")
        (reader.clone / f"exports/2024-{month}.csv.gz").write_bytes(export)
    visits = pl.DataFrame({"chol": [4.4, 7.1], "age": [39, 70]})
    visits.write_parquet(reader.clone / "warehouse/visits/0.parquet")

    reader.follow(to_follow("docs/data-files.md"))


def test_a_small_graph_is_embedded(reader):
    ring = "".join(f"{node} {(node + 1) % 50}\n" for node in range(50))
    (reader.clone / "edges.txt").write_text(ring)
    reader.stand_ins["samples: 20000000"] = "samples: 20000"
    reader.follow(to_follow("docs/graph-embedding.md"))


@pytest.mark.parametrize("page", OTHERS)
def test_a_page_works_on_the_examples_cluster(reader_with_a_cluster, page):
    reader_with_a_cluster.follow(to_follow(page))
