"""The ledger knows a row by its text, which no read option and no other row may change."""

import json
import sqlite3
from contextlib import closing

import pandas as pd
import polars as pl
import pytest

from plait.readers import source_of_part
from plait.spec.part import Part
from plait.spec.sources import Query
from plait_worker.task.row_sets import RowSet, tag_texts
from tests.support.workbooks import xlsx

NAMES = ["dose", "n", "sex", "town"]
ROWS = [[n + 0.125, n, 1 + n % 2, "Zürich"] for n in range(12)]
OPTIONS = [
    {"names": ["a", "b", "c", "d"]},
    {"missing": [1, "Zürich"], "decimal": ","},
    {"types": {"sex": "number", "n": "text"}, "encoding": "latin-1"},
    {"folder_columns": True},
]


def save(path, format, rows):
    path.unlink(missing_ok=True)
    frame = pd.DataFrame(rows, columns=NAMES)
    if format == "csv":
        frame.to_csv(path, index=False)
    elif format == "excel":
        path.write_bytes(xlsx({"S": [NAMES, *rows]}))
    elif format == "stata":
        frame.to_stata(path, write_index=False, value_labels={"sex": {1: "male", 2: "female"}})
    elif format == "jsonl":
        pairs = [list(zip(NAMES, row, strict=True))[:: 1 if row[1] else -1] for row in rows]
        path.write_text("\n".join(json.dumps(dict(row)) for row in pairs))
    else:
        with closing(sqlite3.connect(path)) as database:
            frame.to_sql("t", database, index=False)


@pytest.mark.parametrize("format", ["excel", "stata", "jsonl", "sqlite", "database"])
def test_a_row_is_the_same_under_any_options_and_in_a_csv(tmp_path, format):
    (path := tmp_path / "year=2024/t").parent.mkdir()
    queries = {"t": Query(url=f"sqlite:///{path}", query="SELECT * FROM t ORDER BY random()")}

    def rows_of(format, rows, read=None, shares=1):
        save(path, format, rows)
        place = {"source": "t"} if format == "database" else {"path": "."}
        parts = [
            Part(site="a", read=read or {}, share=s, shares=shares, **place) for s in range(shares)
        ]
        sources = [source_of_part(part, tmp_path, queries) for part in parts]
        texts = pl.concat(batch for source in sources for batch in source.open().row_texts())
        return RowSet.of(tag_texts([texts], b"salt"), None, {})

    known = rows_of("csv", ROWS)
    assert [rows_of(format, ROWS, read, 2).difference(known) for read in OPTIONS] == [0] * 4
    assert rows_of(format, ROWS[1:]).difference(known) == 1
