"""SQLite files, and columns from the names of folders."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from plait.errors import DataChanged, DataError
from plait.readers import as_source, read_table

PATIENTS = """CREATE TABLE "the ""old"" ones" (id, age, photo);
INSERT INTO "the ""old"" ones" VALUES ('001', 61, x'00'), ('002', '47', NULL), ('003', '', NULL);"""


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "my study?.db", isolation_level=None)) as connection:
        connection.executescript(PATIENTS)
        yield connection


def ages(folder, **options):
    return read_table(as_source(folder, options), {"age": "number"})["age"].to_list()


def test_the_only_table_is_read_and_one_of_several_must_be_named(database, tmp_path):
    assert ages(tmp_path) == [61, 47, None]
    database.execute('CREATE VIEW older AS SELECT * FROM "the ""old"" ones" WHERE id = \'001\'')
    assert ages(tmp_path, table="Older") == [61]
    with pytest.raises(DataError, match='set `table` to one of older, the "old" ones'):
        ages(tmp_path)
    for wrong in ("sqlite_master", "older WHERE age > 60"):
        with pytest.raises(DataError, match=f"no table '{wrong}'; known: older, the"):
            ages(tmp_path, table=wrong)


def test_a_binary_column_is_refused_only_if_it_is_used(database, tmp_path):
    with pytest.raises(DataError, match="row 1, column 'photo': a list or binary value"):
        read_table(as_source(tmp_path))


def test_rows_in_the_write_ahead_log_are_read_and_are_part_of_the_fingerprint(database, tmp_path):
    add = 'INSERT INTO "the ""old"" ones" (age) VALUES (5)'
    database.executescript(f"PRAGMA journal_mode = WAL; {add}")
    source = as_source(tmp_path)
    before = source.fingerprint()
    assert ages(tmp_path) == [61, 47, None, 5]
    assert as_source(tmp_path).fingerprint() == before
    database.execute(add)
    assert as_source(tmp_path).fingerprint() != before
    with pytest.raises(DataChanged):
        source.open()


def test_a_damaged_database_is_refused(database, tmp_path, read):
    with pytest.raises(DataError, match=r"^data.csv: not a readable SQLite database"):
        read((tmp_path / "my study?.db").read_bytes()[:4000])


def test_folders_become_columns_only_on_request(tmp_path):
    folders = ["year=2023/ward=a%2Fb", "year=2024/ward=__HIVE_DEFAULT_PARTITION__/n=9"]
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folders[0] / "0.csv").write_text("n\n1\n2\n")
    pl.DataFrame({"n": [3]}).write_parquet(tmp_path / folders[1] / "0.parquet")
    assert read_table(as_source(tmp_path)).columns == ["n"]
    assert read_table(as_source(tmp_path, {"folder_columns": True})).to_dict(as_series=False) == {
        "n": [1, 2, 3],
        "year": [2023, 2023, 2024],
        "ward": ["a/b", "a/b", None],
    }
