"""Workers that read from a real PostgreSQL server."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psycopg
import pytest
import statsmodels.formula.api as smf

from plait.errors import DataError, InputError
from plait.readers import read_table, source_of_part
from plait.spec.part import Part
from plait.spec.sources import Query
from plait_worker.settings import WorkerSettings
from tests.support.cluster import Cluster, eventually
from tests.support.postgres import Postgres

slow = pytest.mark.slow
QUERIES = {
    "visits": "SELECT y, x, arm FROM confidential ORDER BY random()",
    "nearly": "SELECT y, x, arm FROM confidential WHERE n > 0",
    "drifting": "SELECT y + random() AS y, x, arm FROM confidential",
    "broken": "SELECT arm::int AS y FROM confidential",
    "unlisted": "SELECT 1",
}


@pytest.fixture(scope="module")
def server():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"n": range(200), "x": rng.normal(size=200)})
    table["arm"] = rng.choice(["verum", "placebo"], 200)
    table["y"] = table.x + (table.arm == "verum") + rng.normal(size=200)
    with Postgres() as postgres, psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE confidential (n int, x float8, arm text, y float8)")
        insert = "INSERT INTO confidential VALUES (%s, %s, %s, %s)"
        connection.cursor().executemany(insert, table.itertuples(index=False))
        postgres.table, postgres.execute = table, connection.execute
        yield postgres


@pytest.fixture(scope="module")
def lyon(server, redis_url, tmp_path_factory):
    folder, private = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("private")
    sources = {name: {"url": server.url, "query": query} for name, query in QUERIES.items()}
    sources["locked"] = {"url": server.url.replace("@", "x@"), "query": "SELECT 1"}
    (private / "sources.yaml").write_text(json.dumps(sources))
    allowed = [f"source:{name}" for name in sources if name != "unlisted"]
    rules = {"files": [*allowed, "source:v*"], "min_difference": 10}
    (private / "policy.yaml").write_text(json.dumps(rules))
    settings = {"sources": private / "sources.yaml", "audit_log": private / "audit.jsonl"}
    with Cluster(folder, redis_url, lease=20) as cluster:
        cluster.add_worker("lyon", policy=str(private / "policy.yaml"), state=private, **settings)
        cluster.add_worker("open", sources=private / "sources.yaml")

        def run(*sources, site="lyon", shares=1):
            parts = [{"site": site, "source": source, "shares": shares} for source in sources]
            job = {"algorithm": "glm", "params": {"formula": "y ~ x + arm"}}
            handle = cluster.client.submit(job | {"dataset": {"parts": parts}})
            return handle, handle.wait()

        yield SimpleNamespace(run=run, cluster=cluster, audit=settings["audit_log"])


def query(server, text):
    queries = {"q": Query(url=server.url, query=text)}
    return read_table(source_of_part(Part(site="a", source="q"), ".", queries))


@slow
def test_postgresqls_types_keep_their_meaning(server):
    cells = {
        "5.7::real": 5.7,
        "2.50::numeric(7, 2)": 2.5,
        "'NaN'::numeric": None,
        "9007199254740993": "9007199254740993",
        "true": 1,
        "'250'::text": "250",
        "'100% :sure'::char(12)": "100% :sure",
        "'1950-02-28'::date": "1950-02-28",
        "'2024-01-01 00:30+01'::timestamptz": "2023-12-31 23:30:00",
        "NULL::int": None,
    }
    columns = ", ".join(f"{cell} AS c{at}" for at, cell in enumerate(cells))
    assert query(server, f"SELECT {columns};").row(0) == tuple(cells.values())


@slow
@pytest.mark.parametrize(
    "text",
    [
        "DELETE FROM confidential RETURNING n",
        "SELECT nextval('counter')",
        "SELECT 1; COMMIT; DELETE FROM confidential",
    ],
)
def test_a_query_cannot_write(server, text):
    server.execute("CREATE SEQUENCE IF NOT EXISTS counter")
    with pytest.raises(DataError, match="the query failed"):
        query(server, text)
    assert server.execute("SELECT count(*) FROM confidential").fetchone() == (200,)


@slow
def test_rows_come_through_a_cursor_on_the_server(server):
    cursors = "SELECT n, (SELECT count(*) FROM pg_cursors WHERE name != '') AS open"
    table = query(server, f"{cursors} FROM generate_series(1, 150000) AS n")
    assert (table["n"].sum(), table["open"].min()) == (150_000 * 150_001 // 2, 1)


@slow
def test_shuffled_rows_give_the_pooled_fit_and_the_same_bytes_each_time(lyon, server):
    first, second = (lyon.run("visits", shares=2)[0].result() for _ in range(2))
    expected = smf.ols("y ~ x + arm", server.table).fit().params
    assert sorted(t["estimate"] for t in first["terms"]) == pytest.approx(
        sorted(expected), rel=1e-9
    )
    assert first == second
    started, ended = (
        next(e for e in map(json.loads, lyon.audit.read_text().splitlines()) if e["event"] == event)
        for event in ("started", "ended")
    )
    assert (started["part"]["source"], ended["files"]) == ("visits", ["source:visits"])


@slow
@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (["broken"], {"site": "open"}, "source:broken: the query failed (InvalidTextRepr"),
        (["locked"], {"site": "open"}, "cannot connect to the database (OperationalError)"),
        (["unlisted"], {}, "rule `files`: 'source:unlisted' is not among the allowed files"),
        (["visit"], {}, "no such source; known: broken, drifting, locked, nearly, visits"),
        (["drifting"], {"shares": 2, "site": "open"}, "the query's rows changed"),
        (["visits", "nearly"], {}, "two of the job's parts at this site overlap"),
    ],
)
def test_a_refusal_names_its_cause_and_no_password_sql_or_cell(
    lyon, server, sources, options, message
):
    handle, job = lyon.run(*sources, **options)
    assert message in job.error.message
    left = job.model_dump_json() + str(list(handle.logs())) + lyon.audit.read_text()
    assert not [
        word for word in (server.password, "confidential", "verum", "placebo") if word in left
    ]
    assert not any(server.password in worker.log.read_text() for worker in lyon.cluster.workers)


@slow
def test_the_ledger_knows_a_row_whichever_source_gives_it(lyon):
    lyon.run("visits")[0].result()
    assert "`min_difference`" in lyon.run("nearly")[1].error.message


@slow
def test_a_job_resumes_on_the_same_rows_and_not_on_changed_ones(lyon, server):
    parts = [{"site": "open", "source": "visits"}]
    params = {"label": "y", "features": ["x"], "epochs": 100_000}
    spec = {"algorithm": "mlp", "params": params, "dataset": {"parts": parts}}

    def stop_after_a_checkpoint(job, step):
        eventually(lambda: (job.status().checkpoint_step or 0) > step, "a checkpoint")
        job.cancel()
        return job.wait().checkpoint_step

    job = lyon.cluster.client.submit(spec | {"checkpoint_seconds": 0})
    step = stop_after_a_checkpoint(job, 0)
    stop_after_a_checkpoint(job := job.resume(), step)
    server.execute("UPDATE confidential SET x = -x WHERE n = 5")
    try:
        assert job.resume().wait().error.kind == "DataChanged"
    finally:
        server.execute("UPDATE confidential SET x = -x WHERE n = 5")


def test_a_sources_file_in_the_data_folder_is_refused(tmp_path):
    (tmp_path / "sources.yaml").write_text("{}")
    with pytest.raises(InputError, match="a job could read its passwords"):
        WorkerSettings("http://localhost", "t", "lyon", tmp_path, sources=tmp_path / "sources.yaml")
