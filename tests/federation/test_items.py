"""A part as files or as records."""

import gzip
import json
import tracemalloc
from pathlib import Path

import polars as pl
import pytest

import plait
from plait import testing
from plait.algorithms.inspect import inspect
from plait.errors import DataChanged, DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN
from plait.readers import FileSource, as_source, read_table
from plait.spec.part import Part

FILES = {"format": "files"}


def run(body, *parts, **options):
    """What `body` gives for each part."""
    found = {}

    @plait.algorithm("look", secure=True)
    def look(task, params):
        found[task.rank] = body(task.data)

    testing.run(look, {}, parts, **options)
    return [found[rank] for rank in sorted(found)]


def rules(**given):
    return OPEN.model_copy(update=given)


@pytest.fixture
def scans(tmp_path):
    for name in ("cat/1.png", "cat/2.PNG", "dog/old/3.png", "dog/notes.json", "dog/.hidden"):
        (path := tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "scans"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (None, ["cat/1.png", "cat/2.PNG", "dog/notes.json", "dog/old/3.png"]),
        ("*.png", ["cat/1.png", "cat/2.PNG", "dog/old/3.png"]),
        ("dog/*", ["dog/notes.json"]),
        ("dog/**/*.png", ["dog/old/3.png"]),
        ("*.gif", []),
    ],
)
def test_files_come_in_order_and_the_audit_log_has_just_those(scans, pattern, expected):
    source = as_source(scans, FILES)
    [files] = run(lambda data: data.files(pattern), source)

    assert [file.read_text() for file in files] == expected
    assert [Path(file).read_text() for file in files] == expected
    assert source.files_read == [f"scans/{name}" for name in expected]
    assert source.columns_read == ["content"]


@pytest.mark.parametrize(
    ("pattern", "folders"),
    [("*/*.png", {"cat"}), ("**/*.png", {"cat", "old"}), (".cache/*.png", {".cache"})],
)
def test_a_glob_enters_no_hidden_folder_that_it_does_not_name(scans, pattern, folders):
    for name in (".cache", "cat/.ipynb_checkpoints", "__MACOSX"):
        (scans / name).mkdir()
        (scans / name / "1.png").touch()
    source = FileSource.of(scans, Part(site="bern", path=pattern, read=FILES))
    [files] = run(lambda data: data.files(), source)
    assert {file.parent.name for file in files} == folders


def test_files_are_rows_to_conditions_and_to_inspect(scans):
    [files] = run(lambda data: data.where("folder == 'cat'").files("2.*"), scans, read=FILES)
    assert [(file.parent.name, file.stem) for file in files] == [("cat", "2")]
    found = testing.run(inspect, {}, [scans], read=FILES)
    assert [column["name"] for column in found["schema"]] == ["path", "folder"]
    assert found["parts"][0]["rows"] == 4


def test_a_link_has_its_own_folder_and_cannot_leave_the_data_folder(scans, tmp_path_factory):
    (scans / "dog/4.png").symlink_to(scans / "cat/1.png")
    (scans / "dog/loop").symlink_to(scans)
    [files] = run(lambda data: data.files("4.png"), scans, read=FILES)
    assert [(file.parent.name, file.read_text()) for file in files] == [("dog", "cat/1.png")]

    (scans / "away").symlink_to(tmp_path_factory.mktemp("outside"))
    with pytest.raises(DataError, match="outside the data folder"):
        run(lambda data: data.files(), scans, read=FILES)


def test_the_fingerprint_covers_names_and_bytes_and_a_change_is_noticed(scans):
    seen = [(source := as_source(scans, FILES)).fingerprint()]
    [[file]] = run(lambda data: data.files("1.png"), source)
    (scans / "cat/1.png").write_text("other bytes")
    with pytest.raises(DataChanged, match=r"scans/cat/1\.png"):
        file.read_bytes()
    seen.append(as_source(scans, FILES).fingerprint())
    (scans / "cat/1.png").rename(scans / "dog/1.png")
    assert len({*seen, as_source(scans, FILES).fingerprint()}) == 3


@pytest.mark.parametrize(
    ("policy", "rule"),
    [
        (rules(min_rows=4), "min_rows"),
        (rules(files=("scans/cat",)), "files"),
        (rules(columns=("folder",)), "columns"),
        (rules(unit="patient"), "unit"),
        (rules(unit="folder", min_rows=3), "min_rows"),
    ],
)
def test_the_policy_judges_the_files_that_match(scans, policy, rule):
    with pytest.raises(PolicyError, match=f"rule `{rule}`"):
        run(lambda data: data.files("*.png"), scans, read=FILES, policy=policy)


def test_many_files_are_audited_by_folder(tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(1001):
        (tmp_path / f"many/{number}.txt").touch()
    source = as_source(tmp_path / "many", FILES)
    assert run(lambda data: len(data.files()), source) == [1001]
    assert source.files_read == ["many/ (1001 files)"]


def test_a_table_has_no_files():
    with pytest.raises(InputError, match="format: files"):
        run(lambda data: data.files(), {"x": [1, 2]})


RECORDS = [
    {"id": n, "Text": f"é {n}", "turns": [{"role": "user"}], "at": {"town": "Bern", "ward": n}}
    for n in range(12)
]


@pytest.fixture
def lines(tmp_path):
    text = "".join(f"{json.dumps(record, ensure_ascii=False)}\n\n" for record in RECORDS)
    (path := tmp_path / "notes.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return path


def test_records_are_as_they_were_written(lines):
    [records] = run(lambda data: data.where("id >= 2").records(), lines, policy=GUARDED)
    assert list(records) == records[:] == RECORDS[2:]
    assert (records[-1], records.place(0)) == (RECORDS[-1], "site 'site0', notes.jsonl.gz, line 5")


def test_records_hold_only_what_the_policy_allows(lines):
    source, policy = as_source(lines), rules(identifiers=("id", "at.ward"))
    [records] = run(lambda data: data.records(), source, policy=policy)
    assert records[0] == {"Text": "é 0", "turns": [{"role": "user"}], "at": {"town": "Bern"}}
    assert (source.files_read, source.columns_read) == ([lines.name], ["Text", "turns", "at.town"])
    with pytest.raises(PolicyError, match="`identifiers`"):
        run(lambda data: data.records(["at.ward"]), lines, policy=policy)
    with pytest.raises(PolicyError, match="`min_rows`"):
        run(lambda data: data.where("id > 2").records(), lines, policy=GUARDED)


def test_named_columns_come_from_any_format_and_are_harmonised(lines):
    def first(*parts, **options):
        return run(lambda data: data.records(["text"])[0], *parts, **options)

    assert first(lines, {"text": ["a"]}) == [{"text": "é 0"}, {"text": "a"}]
    renamed = {"rename": {"Text": "old", "at.town": "text"}}
    assert first(lines, harmonise=[renamed]) == [{"text": "Bern"}]
    assert first(lines, harmonise=[{"recode": {"text": {"é 0": "b"}}}]) == [{"text": "b"}]


def test_long_texts_stay_out_of_memory(tmp_path):
    texts = [f"{number} " + "word " * 10_000 for number in range(400)]
    with (path := tmp_path / "long.jsonl").open("w") as file:
        file.writelines(f"{json.dumps({'n': n, 'text': text})}\n" for n, text in enumerate(texts))
    run(lambda data: data.records(["text"]), path)  # This loads what libraries load on first use.
    source = as_source(path)
    tracemalloc.start()
    try:
        [records] = run(lambda data: data.records(["text"]), source)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    [table] = source.open()._tables
    in_polars = sum(
        column.text.estimated_size() for column in table._all if column.text is not None
    )
    assert held + in_polars < path.stat().st_size / 10
    assert records[399] == {"text": texts[399]}
    assert read_table(source)["text"].equals(pl.Series([text.strip() for text in texts]))
