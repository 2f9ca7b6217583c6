import os

import numpy as np
import polars as pl
import pytest

from plait.errors import DataError
from plait.readers import FileSource, read_table
from plait.spec.part import Part


@pytest.fixture
def folder(tmp_path):
    data = tmp_path / "data"
    (data / "years/2024").mkdir(parents=True)
    (data / "years/2022.csv").write_text('n,note\n0,"two\nlines"\n\n1,b\n2,c\n')
    (data / "years/2023.csv").write_text("")
    pl.DataFrame({"NOTE": [*"defg"], "N": [3, 4, 5, 6]}).write_parquet(data / "years/2024/a.pq")
    for stray in ("README.md", "_SUCCESS", ".hidden.csv"):
        (data / "years" / stray).write_text("n\n99\n")
    (tmp_path / "data-private").mkdir()
    (tmp_path / "data-private/secret.csv").write_text("n\n1\n")
    return data


def source(folder, path, **fields):
    return FileSource(folder, Part(site="bern", path=path, **fields))


@pytest.mark.parametrize("shares", [1, 2, 3, 9])
def test_the_shares_of_a_folder_are_its_rows_in_order(folder, shares):
    parts = [source(folder, "years", share=share, shares=shares) for share in range(shares)]
    frames = [read_table(part, types={"n": "number", "note": "text"}) for part in parts]
    assert pl.concat(frames).rows() == list(enumerate(["two\nlines", *"bcdefg"]))
    assert np.ptp([len(frame) for frame in frames]) <= 1


def test_a_share_knows_the_lines_of_its_rows(folder):
    contents = source(folder, "years/2022.csv", share=1, shares=2).open()
    assert contents.place(0) == "site 'bern', years/2022.csv, line 5"


def test_a_source_records_what_it_has_read(folder):
    part = source(folder, "years/*.csv")
    assert (part.files_read, part.columns_read) == ([], [])
    read_table(part, types={"n": "number"})
    assert (part.files_read, part.columns_read) == (["years/2022.csv", "years/2023.csv"], ["n"])


def test_links_that_stay_inside_are_followed_once(folder):
    (folder / "years/loop").symlink_to(folder / "years")
    (folder / "years/again.csv").symlink_to("2022.csv")
    assert len(read_table(source(folder, "years"))) == 7


@pytest.mark.parametrize(
    "path",
    [
        "../data-private/secret.csv",
        "../data-private/absent.csv",
        "../*/secret.csv",
        "years/*/../../../data-private/*.csv",
        "{outside}/secret.csv",
        "links/file.csv",
        "links/folder/secret.csv",
        "links/*.csv",
        "links/*/s*",
        "**/*.csv",
        "links",
    ],
)
def test_nothing_outside_the_data_folder_is_read(folder, path):
    outside = folder.parent / "data-private"
    (folder / "links").mkdir()
    (folder / "links/file.csv").symlink_to(outside / "secret.csv")
    (folder / "links/folder").symlink_to(outside)
    part = source(folder, path.format(outside=outside))
    for use in (part.open, part.fingerprint):
        with pytest.raises(DataError, match=r"site 'bern'.*outside the data folder"):
            use()
    assert part.files_read == []


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.csv", "no such file"),
        ("*.tsv", "no data file"),
        ("pipe", "not a regular file"),
        ("a\0b", "not a valid path"),
    ],
)
def test_a_path_that_names_no_file_is_refused(folder, path, message):
    os.mkfifo(folder / "pipe")
    with pytest.raises(DataError, match=f"site 'bern'.*{message}"):
        source(folder, path).open()


def test_a_fingerprint_changes_with_the_files_and_with_nothing_else(folder):
    seen = [source(folder, "years").fingerprint()]
    assert source(folder, "years").fingerprint() == seen[0]
    seen.append(source(folder, "years", read={"missing": ["0"]}).fingerprint())
    (folder / "years/2025.csv").write_text("n,note\n7,h\n")
    seen.append(source(folder, "years").fingerprint())
    os.utime(folder / "years/2025.csv", ns=(1, 1))
    assert source(folder, "years").fingerprint() == seen[-1]
    (folder / "years/2025.csv").write_text("n,note\n8,h\n")
    os.utime(folder / "years/2025.csv", ns=(1, 1))
    seen.append(source(folder, "years").fingerprint())
    assert len(set(seen)) == 4
