"""A text file gives the same rows, lines and refusals however it is cut into blocks and shares."""

import csv
import gzip
import io
import random
import tracemalloc

import numpy as np
import pytest

from plait.errors import DataChanged, DataError
from plait.readers import FileSource, as_source, read_table
from plait.readers.formats import segments, text
from plait.spec.part import Part
from tests.support.patients import runner


@pytest.fixture(params=["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def small_blocks(monkeypatch, request):
    if request.param == "compiled":
        monkeypatch.setattr(segments, "LARGE_FILE_BYTES", 0)
        monkeypatch.setattr("plait.readers.source.LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 97)
    monkeypatch.setattr(text, "_HEAD_BYTES", 200)
    monkeypatch.setattr(segments, "_BATCH_BYTES", 700)
    monkeypatch.setattr(segments, "_KEPT_BYTES", 300)


@pytest.mark.parametrize("seed", range(24))
def test_shares_hold_the_rows_and_lines_that_were_written(tmp_path, small_blocks, seed):
    rng = random.Random(seed)
    separator, ending = rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\r"])
    notes = rng.choice([["plain"], ["plain", "a\nb\nc", 'say "x"', "a,b;c"]])
    file, rows, lines = io.StringIO(), [], []
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    file.write("A title\n\n")
    writer.writerow(["n", "note", "dose"])
    for n in range(80):
        file.write(rng.choice(["", "", "", "\n", separator * 2 + "\n"]))
        rows.append((n, "Genève" if n == 70 else rng.choice(notes), n / 4))
        lines.append(file.getvalue().count("\n") + 1)
        dose = str(n / 4).replace(".", "," if separator == ";" else ".")
        writer.writerow([n, rows[-1][1], dose] + [""] * (seed % 3 == 0 and n == 75))
    file.write("The end of a long report\n\n" * 9)
    encoding = ["utf-8", "utf-8-sig", "cp1252", "utf-16"][seed % 4]
    content = file.getvalue().strip().replace("\n", ending).encode(encoding)
    (tmp_path / "t").write_bytes(rng.choice([bytes, gzip.compress])(content))
    part = {"site": "a", "path": "t", "read": {"skip_footer": 9}, "shares": 3}
    sources = [FileSource(tmp_path, Part(**part, share=share)) for share in range(3)]
    assert [row for source in sources for row in read_table(source).rows()] == rows
    places = [source.open().place(at) for source in sources for at in range(source.open().rows)]
    assert places == [f"site 'a', t, line {line}" for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_compiled_loops_read_every_cell_as_the_plain_ones_do(tmp_path, monkeypatch, seed):
    rng, (separator, mark) = random.Random(seed), [",.", ";,", "\t."][seed % 3]
    odd = [
        "",
        " ",
        "NA",
        "-",
        ".",
        "-.5",
        "5.",
        "1.0",
        "-0.0",
        "007",
        "1.2.3",
        "+1.5",
        " 2.5",
        "99.9",
    ]
    odd += ["1e-3", "1.5e3", "--1.5", "1-.5", "é", "true", "9007199254740993", "0.1" + "0" * 30]
    odd += ['say "x"', "a\nb" * 40, "1,5;2\t"] * (seed % 2)

    def number():
        digits = rng.randint(1, 18)
        return f"{rng.uniform(-1, 1) * 10 ** rng.randint(0, digits):.{rng.randint(1, digits)}f}"

    width = rng.choice([2, 7, 40])
    rows = [[number() for _ in range(width)] for _ in range(400)]
    for row in rows[20:]:
        row[rng.randrange(width)] = rng.choice(odd)
    with (tmp_path / "t").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(f"c{at}" for at in range(width))
        writer.writerows([cell.replace(".", mark) for cell in row] for row in rows)
    read = {"decimal": mark, "missing": ["NA", "99.9"], "quote": '"'}
    part = Part(site="a", path="t", read=read, share=seed % 2, shares=2)
    positions = rng.sample(range(width), rng.randint(1, width))

    def parsed():
        contents = FileSource(tmp_path, part).open()
        found = contents._parse(contents._tables[0], [f"c{at}" for at in positions])
        return [vars(cells) for cells, _ in found]

    monkeypatch.setattr(text, "_BLOCK_BYTES", 1000)
    expected = parsed()
    monkeypatch.setattr(segments, "LARGE_FILE_BYTES", 0)
    np.testing.assert_equal(found := parsed(), expected)
    if not part.share:
        written = [float(row[positions[0]]) for row in rows[:20]]
        assert found[0]["values"][:20].tolist() == written


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b"1,2,3\n4\n", "line 202: 3 cells where the table has 2"),
        (b'1,"2\n3,4\n', "line 202: a quote is opened and not closed"),
        (b"1,?\n", "line 202, column 'b': not a number"),
        (b"1,007\n", "line 202, column 'b': a leading zero"),
        (b"Total,9\n", "line 202: this looks like a row of totals"),
        (b"\xc3\xa9,1\n" + b"1,2\n" * 50 + b"\xe9,1\n", "line 253: not utf-8; set `encoding`"),
        (b"\xe9,1\n" + b"1,2\n" * 50 + b"\xc3\xa9,1\n", "line 253: the file is neither UTF-8"),
    ],
)
def test_a_late_fault_is_refused_with_its_line(read, small_blocks, last, message):
    with pytest.raises(DataError, match=message):
        read(b"a,b\n" + b"1,2\n" * 200 + last)


def test_both_decimal_marks_are_weighed_over_all_batches(read, small_blocks):
    rows = "a;b\n" + "1.234;7\n" * 300
    assert read(rows + "1.234,5;0,5\n")["a"][0] == 1234
    with pytest.raises(DataError, match="line 3, column 'a': the file does not show clearly"):
        read(rows.replace("\n", "\n2,5;7\n", 1))


def test_a_file_that_changes_between_two_reads_is_refused(tmp_path, small_blocks):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 200)
    source = as_source(path)
    source.fingerprint()
    read_table(source, {"a": "number"})
    path.write_text("a,b\n" + "1,3\n" * 200)
    with pytest.raises(DataChanged):
        read_table(source, {"b": "number"})


@pytest.mark.slow
def test_a_large_file_gives_the_same_fit_and_cohort(tmp_path, monkeypatch, redis_url):
    x = np.random.default_rng(0).normal(size=(300, 3))
    np.savetxt(path := tmp_path / "t.csv", x, "%.4f", ",", header="y,a,b", comments="")
    options = {"derive": {"c": "a * b"}, "cohort": [{"name": "high", "where": "a > -1"}]}
    expected = runner(redis_url)("glm", {"formula": "y ~ a + c"}, [path], **options)
    monkeypatch.setattr(segments, "LARGE_FILE_BYTES", 0)
    found = runner(redis_url)("glm", {"formula": "y ~ a + c"}, [path], **options)
    assert found.document == expected.document
    assert found["flow"][0]["kept"] == (x[:, 1] > -1).sum()


def test_the_text_is_not_held_in_memory_and_a_table_has_no_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1 << 20)
    monkeypatch.setattr(segments, "_BATCH_BYTES", 1 << 20)
    (path := tmp_path / "t.csv").write_text("a,b\n" + f"1,{'x' * 997}\n" * 40_000)
    tracemalloc.start()
    try:
        assert read_table(as_source(path), {"a": "number"})["a"].sum() == 40_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
