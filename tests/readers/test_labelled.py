"""The files of Stata, SPSS and SAS, as R's haven and pandas write them."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from plait.errors import DataChanged, DataError
from plait.readers import as_source, read_table

SAMPLES = Path(__file__).parent / "samples"
FILES = ["visits.dta", "visits.sav", "visits.zsav", "visits.sas7bdat", "visits.xpt"]
VISITS = {
    "id": ["001", "002", "010", "011"],
    "town": ["Zürich", None, "Bern", "Genève"],
    "weight": [70.25, None, 0.1 + 0.2, 81],
    "born": ["1950-02-28", "2000-01-01", None, "1899-12-31"],
    "seen": ["2024-01-31 08:30:00", "2024-02-01", None, "1959-12-31 23:59:59"],
    "sex": ["male", "female", None, "female"],
    "age": [61, 47, None, 35],
}


@pytest.fixture
def stata(tmp_path):
    def stata(columns, **options):
        pd.DataFrame(columns).to_stata(path := tmp_path / "made.dta", write_index=False, **options)
        return path.read_bytes()

    return stata


@pytest.mark.parametrize("name", FILES)
def test_labels_missing_codes_and_dates_are_read_whatever_the_files_name(read, name):
    assert read((SAMPLES / name).read_bytes(), "export") == VISITS


@pytest.mark.parametrize("name", FILES)
def test_options_for_other_sites_text_files_change_nothing(read, name):
    options = {"decimal": ",", "date_format": "%d/%m/%Y", "types": {"born": "date"}}
    assert read((SAMPLES / name).read_bytes(), skip_rows=1, header=True, **options) == VISITS


def test_an_encoding_does_not_override_utf8_or_rename_columns(read):
    for encoding in ("latin-1", "cp037"):
        assert read((SAMPLES / "visits.sav").read_bytes(), encoding=encoding) == VISITS


def test_text_codes_have_labels_and_missing_codes_too(read):
    assert read((SAMPLES / "wards.sav").read_bytes()) == {
        "ward": ["surgery", "medicine", None, "o"]
    }


def test_types_gives_the_codes_in_place_of_the_labels(read):
    assert read((SAMPLES / "visits.sav").read_bytes(), types={"Sex": "number"})["sex"] == [
        1,
        2,
        None,
        2,
    ]


def test_a_label_on_one_of_many_numbers_is_neither_a_number_nor_makes_a_factor(read, stata):
    file = stata({"age": [61, 999, 47, 35]}, value_labels={"age": {999: "Refused"}})
    with pytest.raises(DataError, match=r"row 2, column 'age': not a number.*`missing`") as error:
        read(file)
    assert "Refused" not in str(error.value)
    for marker in (999, "Refused"):
        assert read(file, missing={"age": [marker]}) == {"age": [61, None, 47, 35]}


@pytest.mark.parametrize("version", [114, 117, 118, 119])
def test_every_kind_of_stata_date_and_a_single_float(read, stata, version):
    units = {"td": "1959-11-30", "tm": "1959-11-01", "tq": "2024-10-01", "th": "2024-07-01"}
    units |= {"tw": "2024-01-15", "tc": "2024-03-01 10:20:30.125"}
    columns = {unit: pd.to_datetime([day, None]) for unit, day in units.items()}
    columns["dose"] = np.array([5.7, np.nan], "f4")
    file = stata(columns, convert_dates={unit: unit for unit in units}, version=version)
    assert read(file) == {unit: [day, None] for unit, day in units.items()} | {"dose": [5.7, None]}


def test_sas_takes_labels_from_a_catalog_which_is_part_of_the_data(tmp_path):
    folder = shutil.copytree(SAMPLES / "catalog", tmp_path / "study")
    assert read_table(as_source(folder))["sex"].to_list() == VISITS["sex"]
    source = as_source(folder)
    before = source.fingerprint()
    (folder / "formats.sas7bcat").unlink()
    with pytest.raises(DataChanged):
        source.open()
    assert as_source(folder).fingerprint() != before
    (folder / "formats.sas7bcat").symlink_to(SAMPLES / "catalog/formats.sas7bcat")
    assert read_table(as_source(folder))["sex"].to_list() == [1, 2, None, 2]


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused(read, name):
    whole = (SAMPLES / name).read_bytes()
    for size in (100, len(whole) // 2 + 1, len(whole) - 30):
        with pytest.raises(DataError, match=r"^export: not a readable S\w+ file, or cut short"):
            read(whole[:size], "export")


@pytest.mark.parametrize("name", FILES)
def test_its_bytes_cannot_be_read_as_a_header(read, name):
    with pytest.raises(DataError, match="this is a file of Stata, SPSS or SAS"):
        read((SAMPLES / name).read_bytes(), format="csv", header=True)


def test_a_missing_library_is_named_with_the_command_that_installs_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match="run `pip install pyreadstat`"):
        read((SAMPLES / "visits.dta").read_bytes())
