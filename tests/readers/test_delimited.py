import bz2
import csv
import gzip
import io
import lzma
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import DataError
from plait.readers.formats import text
from plait.readers.formats.records import find_records

CLEAN = 'city,age,weight\nZürich,41,70.5\n"Bern, BE",,1234.25\nGenève,7,-0.5\n'
EUROPEAN = "city;age;weight\nZürich;41;70,5\nBern, BE;;1234,25\nGenève;7;-0,5\n"
HEADER, BODY = CLEAN.split("\n", 1)
TABLE = {
    "city": ["Zürich", "Bern, BE", "Genève"],
    "age": [41, None, 7],
    "weight": [70.5, 1234.25, -0.5],
}
SAVED_AS = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "Latin-1": CLEAN.encode("latin-1"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234,", "1.234,"),
    "thousands spaces": EUROPEAN.replace("1234,", "1\xa0234,"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "tabs": EUROPEAN.replace(";", "\t"),
    "bars": EUROPEAN.replace(";", "|"),
    "spaces": 'city age  weight\nZürich 41 70.5\n"Bern, BE" NA 1234.25\n Genève  7 -0.5\n',
    "padding": ' city , age,weight \n Zürich , 41 ,70.5\n "Bern, BE" , ,1234.25\nGenève,7, -.5\n',
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Patients of 2024\n\n" + CLEAN,
    "title with a comma": "Patients, 2024\n" + EUROPEAN,
    "padded title": "Patients,,\n,,\n" + CLEAN,
    "export details": "Exported:,2024-05-01\nRows:,3\n\n" + CLEAN,
    "group names": "Place,Body,Body\n" + CLEAN,
    "comments": "# made by, well, a script, today\n# second line\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "separator after rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header only": HEADER + ",\n" + BODY,
    "row index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, variant):
    assert read(SAVED_AS[variant]) == TABLE


@pytest.mark.parametrize("top", ["", "CITY,Age,weight\n", "a,b,c\n", "A title\n"])
def test_given_names_apply_with_or_without_a_header(read, top):
    assert read(top + BODY, names=list(TABLE)) == TABLE


def test_thin_rows_at_the_top_of_a_file_without_a_header_are_data(read):
    table = read("u,,\nv,v,v\nw,x,y\nz,t,s\n", names=["a", "b", "c"])
    assert table["a"] == ["u", "v", "w", "z"]


def test_given_names_follow_a_header_that_has_them_in_another_order(read):
    assert read("b,a\n1,2\n", names=["a", "b"]) == {"b": [1], "a": [2]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2.5\n3,4\n", {"x1": [1, 3], "x2": [2.5, 4]}),
        ("1,5;2,5\n3,5;4,5\n", {"x1": [1.5, 3.5], "x2": [2.5, 4.5]}),
        ("dose\n1,5\n2,25\n", {"dose": [1.5, 2.25]}),
        ("city\nNew York\nSan José\n", {"city": ["New York", "San José"]}),
        ('x\n1\n""\n\n2\n', {"x": [1, None, 2]}),
        ('a,b\n5" disk,1\n8" disk,2\n', {"a": ['5" disk', '8" disk'], "b": [1, 2]}),
        ('a,b\n"x\n\ny",1\n"say ""hi""",2\n', {"a": ["x\n\ny", 'say "hi"'], "b": [1, 2]}),
        ("a,b\nx^2,1\n#3,2\n", {"a": ["x^2", "#3"], "b": [1, 2]}),
        ("a,b,c\nx,,\ny,u,v\nz,w,t\n", {"a": [*"xyz"], "b": [None, *"uw"], "c": [None, *"vt"]}),
        ("dose\n1,5\nNA\n" + "\n" * 40 + "2\n", {"dose": [1.5, None, 2]}),
        (",name\nr1,Anna\nr2,Bob\n", {"name": ["Anna", "Bob"]}),
        ("id,2019,2020\n1,5,6\n", {"id": [1], "2019": [5], "2020": [6]}),
        ("x,X\n1,2\n", {"x": [1], "X": [2]}),
        ("a,b\n", {"a": [], "b": []}),
        ("\n \n", {}),
        ("", {}),
    ],
)
def test_small_and_odd_tables_keep_every_row(read, content, expected):
    assert read(content) == expected


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ('a,b\n1,"1,234"\n', "line 2, column 'b'.*`decimal`", {"decimal": "."}, [1234]),
        ("a;b\n1;1.234\n", "line 2, column 'b'.*`decimal`", {"decimal": ","}, [1234]),
        ("a;b\n1;1,234\n", "line 2, column 'b'.*`decimal`", {"decimal": ","}, [1.234]),
        ("id,7.5,3\n1,5,6\n", "line 1.*`header`", {"header": True}, [6]),
        ("f,yes\nm,yes\n", "line 1.*`header`", {"header": False}, ["yes", "yes"]),
        ("a,2019,2020\nx,5,6\n", "line 1.*`header`", {"header": True}, [6]),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4.*`skip_footer`", {"skip_footer": 1}, [1, 2]),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4.*`skip_footer`", {"skip_footer": 0}, [1, 2, 3]),
        ("a,b\nx,1\ny,2\nSource: us\n\n", "line 4.*`skip_footer`", {"skip_footer": 1}, [1, 2]),
        ("b\nшлиф\n".encode("cp1251"), "line 2.*`encoding`", {"encoding": "cp1251"}, ["шлиф"]),
        ("a,a\n1,2\n", "columns 1 and 2.*`names`", {"names": ["a", "b"], "header": True}, [2]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(read, content, message, options, expected):
    with pytest.raises(DataError, match=message):
        read(content)
    assert list(read(content, **options).values())[-1] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n\n4,5\n6,7,8\n", "line 4: 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: 3 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote"),
        ('a,b\n1,"x\n2,"y"\n3,z\n', "line 2: a quote"),
        ('a,b\n"x\ny",1\nz,2\n\nw,oops\n', "line 6, column 'b'"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or cut short"),
        (b"PK\x03\x04rest", "spreadsheet"),
        (bytes(range(256)) * 4, "not a text file"),
        (gzip.compress(b"a,b\n" + b"x" * (6 << 20)), "line 2: longer than the limit"),
        (",".join(f"c{n}" for n in range(20_001)), "the limit is 20,000"),
    ],
    ids=range(11),
)
def test_a_damaged_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(DataError, match=f"data.csv.*{message}"):
        read(content)


CELLS = st.text(alphabet='ab,;"\n é', max_size=4).map(lambda cell: f"<{cell}>")


@settings(max_examples=80)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS) | st.just(()), max_size=8),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    padding=st.sampled_from(["", " "]),
)
def test_rows_and_their_lines_are_found_across_blocks(rows, quoting, padding):
    file, lines = io.StringIO(), []
    for row in rows:
        if row:
            lines.append(file.getvalue().count("\n") + 1)
        file.write(padding)
        csv.writer(file, quoting=quoting, lineterminator="\n").writerow(row)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_BYTES", 7)
        records = find_records(file.getvalue().encode(), ",", range(3, 4), 1, "here")
    pieces = [records.cut(range(at, at + 1)).data.decode() for at in range(len(lines))]
    found = [tuple(*csv.reader([piece], skipinitialspace=True)) for piece in pieces]
    assert found == [row for row in rows if row]
    assert records.lines.tolist() == lines


def test_one_late_cell_settles_the_decimal_mark_of_a_long_file(read):
    rows = "a;b\n" + "1,234;7\n" * 150_000
    assert read(rows + "1;0,5\n")["a"][0] == 1.234
    assert read(rows + "1;0.5\n")["a"][0] == 1234
