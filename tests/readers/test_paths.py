import hashlib
import io
import os

import numpy as np
import polars as pl
import pytest

from plait.errors import DataChanged, DataError
from plait.policy import OPEN
from plait.readers import FileSource, read_table
from plait.readers.edges import read_edges
from plait.readers.formats import text
from plait.spec.part import Part


def saved(format, value):
    """A file with the one row (value, 9). Its size is the same for every digit."""
    file = io.BytesIO()
    if format == "parquet":
        pl.DataFrame({"x1": [float(value)], "x2": [9.0]}).write_parquet(file, compression="lz4")
    elif format == "npy":
        np.save(file, np.array([[value, 9.0]]))
    else:
        file.write({"libsvm": f"9 1:{value}\n"}.get(format, f"{value},9\n").encode())
    return file.getvalue()


def first_value(source, format):
    if format == "edges":
        edges = read_edges(source, OPEN)
        return int(edges.nodes[int(edges.sources[0])])
    return read_table(source)["x1"].item()


def replace(path, content):
    path.with_name(".new").write_bytes(content)
    path.with_name(".new").replace(path)


def rewrite(path, content):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(params=["csv", "libsvm", "parquet", "npy", "edges"])
def format(request):
    return request.param


@pytest.fixture
def source(tmp_path, format):
    (tmp_path / "t").write_bytes(saved(format, 1))
    source = FileSource(tmp_path, Part(site="a", path="t"))
    source.fingerprint()
    return source


@pytest.mark.parametrize("change", [replace, rewrite, lambda path, _: path.unlink()])
@pytest.mark.parametrize("is_open", [False, True])
def test_other_bytes_than_the_fingerprints_are_never_read(
    tmp_path, source, format, change, is_open
):
    if is_open:
        source.open()
    change(tmp_path / "t", saved(format, 2))
    if is_open and format in ("csv", "libsvm"):
        assert first_value(source, format) == 1
    else:
        with pytest.raises(DataChanged, match="site 'a', t: the data changed"):
            first_value(source, format)


def test_a_file_that_is_put_back_reads_as_before(tmp_path, source, format):
    source.open()
    rewrite(tmp_path / "t", saved(format, 2))
    replace(tmp_path / "t", saved(format, 1))
    assert first_value(source, format) == 1


def test_an_unchanged_file_is_hashed_once(source, format, monkeypatch):
    monkeypatch.delattr(hashlib, "file_digest")
    assert first_value(source, format) == 1


def test_a_write_during_a_read_is_the_error_even_if_it_is_undone(tmp_path, source, format):
    @source.files[0].reading()
    def read():
        rewrite(tmp_path / "t", saved(format, 2))
        rewrite(tmp_path / "t", saved(format, 1))
        raise DataError("half a row")

    with pytest.raises(DataChanged):
        read()


def test_a_folder_is_read_as_it_was_listed_for_the_fingerprint(tmp_path):
    (tmp_path / "1.csv").write_text("n\n1\n")
    source = FileSource(tmp_path, Part(site="a", path="*.csv", shares=2, share=1))
    source.file_names()
    before = FileSource(tmp_path, source.part).fingerprint()
    (tmp_path / "2.csv").write_text("n\n2\n")
    assert (source.fingerprint(), read_table(source)["n"].to_list()) == (before, [1])
    with pytest.raises(DataChanged, match=r"site 'a', \*.csv"):
        source.check_shares()


def test_the_fingerprint_is_the_one_that_stored_jobs_hold(tmp_path):
    (tmp_path / "t.csv").write_text("n\n1\n")
    source = FileSource(tmp_path, Part(site="a", path="t.csv", read={"missing": ["?"]}))
    assert source.fingerprint() == (
        "572c0d65ac725548e7095f449fce0b30299f3a3e7c213c47bc99c53ec2cbd8de"
    )


def test_a_file_that_does_not_fit_in_memory_is_named_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("n\n1\n")
    monkeypatch.setattr(text, "_HEAD_BYTES", 1 << 60)
    with pytest.raises(DataError, match=r"site 'a', t.csv: ran out of memory.*Parquet"):
        FileSource(tmp_path, Part(site="a", path="t.csv")).open()
