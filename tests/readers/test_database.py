"""A site's named queries, on SQLite. tests/plait_worker/test_sources.py has them on PostgreSQL."""

import random
import sqlite3
from contextlib import closing

import pytest

from plait.errors import DataChanged, DataError, InputError
from plait.readers import read_table, source_of_part
from plait.spec.part import Part
from plait.spec.sources import Query, load_queries

ROWS = [(n, n / 8, "ab"[n % 2]) for n in range(30)] + [(0, 0.0, "a")]


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE t (n, x, arm)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?)", random.Random(0).sample(ROWS, 31))
        yield connection


@pytest.fixture
def source(database, tmp_path):
    def source(query="SELECT * FROM t ORDER BY random()", order_by=None, axis="rows", **part):
        queries = {"visits": Query(url=f"sqlite:///{tmp_path}/db", query=query, order_by=order_by)}
        part = Part(**{"site": "lyon", "source": "visits"} | part)
        return source_of_part(part, tmp_path, queries, axis)

    return source


def test_rows_and_fingerprint_do_not_depend_on_the_servers_order(source):
    first, second = source(), source()
    assert read_table(first).rows() == read_table(second).rows()
    assert sorted(read_table(first).rows()) == sorted(ROWS)
    assert first.fingerprint() == second.fingerprint()
    shares = [read_table(source(share=share, shares=3)).rows() for share in range(3)]
    assert [row for share in shares for row in share] == read_table(first).rows()


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE t SET x = x + 1e-15 WHERE n = 1",
        "INSERT INTO t VALUES (0, 0.0, 'a')",
        "UPDATE t SET arm = CASE n WHEN 1 THEN 'a' ELSE 'b' END WHERE n IN (1, 2)",
        "ALTER TABLE t RENAME x TO y",
    ],
)
def test_any_change_shows_in_the_fingerprint_and_between_shares(source, database, change):
    early = source(shares=2)
    before = early.fingerprint()
    early.check_shares()
    database.execute(change)
    assert source(shares=2).fingerprint() != before
    with pytest.raises(DataChanged, match="site 'lyon', source:visits"):
        early.check_shares()


def test_parts_side_by_side_need_an_order_that_identifies_rows(source):
    with pytest.raises(DataError, match="must give this source an `order_by`"):
        source(axis="columns").open()
    with pytest.raises(DataError, match="two rows have the same values"):
        source(order_by="n").open()
    with pytest.raises(DataError, match="no column 'id'; known: n, x, arm"):
        source(order_by="id").open()
    ordered = source("SELECT DISTINCT * FROM t", ["arm", "n"], "columns")
    assert read_table(ordered)["n"].to_list() == [*range(0, 30, 2), *range(1, 30, 2)]


def test_a_message_counts_rows_as_the_server_gave_them(source):
    query = "SELECT CASE n WHEN 7 THEN '?' ELSE n END AS v FROM t ORDER BY n"
    with pytest.raises(DataError, match="source:visits, row 9, column 'v': not a number"):
        read_table(source(query))


def test_a_query_cannot_write_and_may_find_no_rows(source, database):
    with pytest.raises(DataError, match=r"the query failed \(OperationalError\)"):
        source("DELETE FROM t RETURNING n").open()
    assert database.execute("SELECT count(*) FROM t").fetchone() == (31,)
    assert read_table(source("SELECT * FROM t WHERE arm LIKE '%:x'", "n")).shape == (0, 3)


def test_a_wrong_source_is_refused_with_the_names_that_exist(source):
    with pytest.raises(DataError, match="source:visit: the site has no such source; known: visits"):
        source(source="visit").open()


def test_a_missing_driver_is_named_with_the_command_that_installs_it(tmp_path):
    queries = {"v": Query(url="mysql+pymysql://u:hunter2@127.0.0.1/d", query="SELECT 1")}
    with pytest.raises(DataError, match="run `pip install pymysql`"):
        source_of_part(Part(site="a", source="v"), tmp_path, queries).open()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v: {url: 'postgresql://u:hunter2@h/d, query: x", "line 1: not valid YAML"),
        ("v: {url: 'u:hunter2@h/d', query: x}", "v.url: its form is postgresql://"),
        ("v: {url: 'postgresql://u:a@hunter2@h/d', query: x}", "write an @ in the password as %40"),
        ("v: {url: 'sqlite://', query: SELECT a, hunter2 FROM t}", "each entry must be NAME"),
        ("v: {url: 'postgresql://u:hunter2@h/d'}", "v.query: Field required"),
        ("postgresql://u:hunter2@h/d: {}", "each entry must be NAME"),
        ("", "each entry must be NAME"),
    ],
)
def test_a_faulty_sources_file_is_refused_without_being_quoted(tmp_path, text, message):
    (path := tmp_path / "sources.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as error:
        load_queries(path)
    assert "hunter2" not in str(error.value)
