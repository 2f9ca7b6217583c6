import csv
import io
import re

import pytest

from plait.csv_output import to_csv
from tests.support.command import ROOT


def read(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-"])
def test_a_formula_stays_text_in_a_header_and_in_a_cell(text):
    assert read(to_csv([text], [[text]])) == [[f"'{text}"], [f"'{text}"]]


def test_numbers_and_ordinary_text_are_left_alone():
    row = [-1, -2.5e-9, "-1", None, "a=b", 'say "a, b"']
    assert to_csv("abcdef", [row]) == 'a,b,c,d,e,f\n-1,-2.5e-09,-1,,a=b,"say ""a, b"""\n'


@pytest.mark.parametrize("text", ["a\r=1+1", "a\n=1+1", "a,=1+1"])
def test_no_text_starts_a_cell_of_its_own(text):
    assert read(to_csv(["x"], [[text]])) == [["x"], [text]]


def test_no_other_module_writes_csv():
    sources = [path for top in ("shared", "services") for path in (ROOT / top).rglob("*.py")]
    writes = re.compile(r"csv\.(Dict)?[wW]riter|\.(write|sink|to)_csv\((?!separator=\" \")")
    # The reader of workbooks writes a sample to memory, to find its header. No user gets that.
    found = {path.name for path in sources if writes.search(path.read_text())}
    assert found == {"csv_output.py", "excel.py"}
