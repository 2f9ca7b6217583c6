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
from plait.readers import FileSource, read_table
from plait.readers.formats import segments, text
from plait.readers.formats.records import Dialect
from plait.spec.part import Part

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
    "UTF-32": CLEAN.encode("utf-32"),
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
        ("n dose\n1 1,5\n2 2,25\n", {"n": [1, 2], "dose": [1.5, 2.25]}),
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
        (b"PK\x03\x04rest", "not a readable xlsx"),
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
def test_rows_and_their_lines_are_found_across_blocks(tmp_path_factory, rows, quoting, padding):
    file, lines = io.StringIO(), []
    for row in rows:
        if row:
            lines.append(file.getvalue().count("\n") + 1)
        file.write(padding)
        csv.writer(file, quoting=quoting, lineterminator="\n").writerow(row)
    (path := tmp_path_factory.getbasetemp() / "blocks.csv").write_text(file.getvalue())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_BYTES", 7)
        patch.setattr(segments, "_KEPT_BYTES", 0)
        indexed = segments.TextRows(text.TextFile(path, None, "here"), Dialect(","), range(3, 4))
        list(indexed.scan(range(1 << 20), 1))
        pieces = [next(indexed.row_texts(range(at, at + 1)))[0] for at in range(indexed.count)]
    found = [tuple(*csv.reader([piece], skipinitialspace=True)) for piece in pieces]
    assert found == [row for row in rows if row]
    assert [indexed.line(at) for at in range(indexed.count)] == lines


def test_one_late_cell_settles_the_decimal_mark_of_a_long_file(read):
    rows = "a;b\n" + "1,234;7\n" * 150_000
    assert read(rows + "1;0,5\n")["a"][0] == 1.234
    assert read(rows + "1;0.5\n")["a"][0] == 1234


@pytest.mark.parametrize(
    "content",
    [
        "id;w\n1;2,5\n2;2.125\n3;3,5\n",
        "id;w\n1;2.5\n2;2,125\n3;3.5\n",
        'id,w\n1,2.5\n2,"2,125"\n3,3.5\n',
        'id,w\n1,"2,5"\n2,2.125\n3,"3,5"\n',
        "id\tw\n1\t2,5\n2\t2.125\n",
        "id;w\n1;2,5\n2;3.5\n",
        "id;w\n0,5;2125\n1,5;2.125\n",
        "id\tw\n70,5\t2.125\n80,5\t1.250\n",
        "id;w\n0.5;3,1\n1.5;2\n",
        "id;w\n1.025;1,3\n1.010;2\n",
        'id,w\n1,"1,3"\n2,2\n',
        "id;w\n" + "1;2,5\n" * 20_000 + "2;2.125\n",
    ],
    ids=range(12),
)
def test_a_file_that_contradicts_itself_on_the_decimal_mark_is_refused(read, content):
    with pytest.raises(DataError, match=r"line \d+, column '(w|id)'.*`decimal`"):
        read(content)


def test_a_contradiction_spares_the_other_columns_and_is_seen_by_every_share(tmp_path):
    (tmp_path / "t.csv").write_text("h;w\n1,5;2,5\n1,75;2.125\n")
    first, second = (
        FileSource(tmp_path, Part(site="s", path="t.csv", share=share, shares=2))
        for share in range(2)
    )
    assert read_table(first, types={"h": "number"})["h"].to_list() == [1.5]
    with pytest.raises(DataError, match="line 3, column 'w'"):
        read_table(second)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("id;w\n1;2,5\n2;2.125\n", {"decimal": ","}, [2.5, 2125]),
        ("id;w\n1;2,5\n2;2.125\n3;1.000,5\n", {}, [2.5, 2125, 1000.5]),
        ("id;w\n0,5;2.125\n1,5;980\n", {}, [2125, 980]),
        ('id,w\n0.5,"2,125"\n1.5,980\n', {}, [2125, 980]),
        ("id;w\n1;1.234.567\n2;2.125\n", {}, [1234567, 2125]),
        ("icd;w\n250.1;2,5\n401.9;3,1\n", {"types": {"icd": "text"}}, [2.5, 3.1]),
        ("note;w\n1.2;8,5\nok;3\nno;4\nlate;5\n", {}, [8.5, 3, 4, 5]),
        ('g,w\n1.025,"1,3"\n1.010,2\n1.030,4\n', {}, ["1,3", "2", "4"]),
        ("g\tw\n0.5\t1,3\n1.5\t2\n2.5\t1,2,4\n", {}, ["1,3", "2", "1,2,4"]),
        ("g;w\n70,5;1,5\n80;2\n", {}, [1.5, 2]),
    ],
)
def test_marks_are_read_as_the_files_other_cells_show(read, content, options, expected):
    assert read(content, **options)["w"] == expected


def test_lists_of_choices_leave_the_point_as_the_decimal_mark(read):
    assert read('s,g\n"1,3",1.025\n2,1.010\n')["g"] == [1.025, 1.01]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("diagnosis\nasthma\ncopd\nasthma\ncopd\nasthma;copd\n", 6),
        ("diagnosis\nasthma\n\nasthma;copd\n", 4),
        ("diagnosis,\nasthma,\ncopd,\nflu,gout\nacne,\n", 4),
        ("main diagnosis,\nflu,gout\nacne,\ncopd,\n", 2),
        ("name\nDoe, J\nRoe, K\n", 2),
        ("a,b\nc,d\ne,f,g\nh,i,j\nk,l,m\n", 3),
        ("a,b\ne,f,g\nh,i,j\n", 2),
        ("name,age\nann,30\n\nname,age,sex\nbob,40,m\ncy,50,m\ndee,60,f\n", 4),
        ("arm\nA\nB\nA,none\nB,5\nA,6\n", 4),
    ],
)
def test_rows_are_not_skipped_as_titles_because_later_rows_have_more_cells(read, content, line):
    with pytest.raises(DataError, match=f"line {line}: .*`skip_rows: {line - 1}`.*`separator`"):
        read(content)


def test_a_separator_keeps_the_rows_that_look_like_titles(read):
    rows = ["asthma", "copd", "asthma", "copd", "asthma;copd"]
    assert read("\n".join(["diagnosis", *rows]), separator=",") == {"diagnosis": rows}


@pytest.mark.parametrize("top", ["Ward export\n", "Wards\n\n", "Wards\nMay\n\n", "# a\n# b\n"])
def test_titles_that_stand_out_are_skipped_above_a_table_of_words(read, top):
    assert read(top + "name,sex\nann,f\nbob,m\n") == {"name": ["ann", "bob"], "sex": ["f", "m"]}


def test_a_first_row_with_a_missing_value_is_not_taken_for_the_header(read):
    with pytest.raises(DataError, match=r"line 1.*`header`"):
        read("ann,NA\nbob,3\ncy,4\n")


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (["ok", '"dizzy', "ok", 'scar 2"', "ok"], 3),
        (["ok", '"', '"', "ok"], 3),
        (['"dizzy', 'scar 2"', '5" disk'], 2),
        (["ok", '"dizzy', "ok"], 3),
    ],
)
def test_stray_quotes_never_join_rows(read, separator, notes, line):
    rows = [("id", "note", "n"), *((f"r{at}", note, "7") for at, note in enumerate(notes))]
    content = "".join(separator.join(row) + "\n" for row in rows)
    with pytest.raises(DataError, match=f"line {line}: a quote.*`quote: none`"):
        read(content)
    assert read(content, quote="none")["note"] == notes


@pytest.mark.parametrize("content", ['a,"b\n1,x\n2,y"\n3,z\n', 'size\n"big\nsmall\n2"\n'])
def test_stray_quotes_are_found_in_the_header_and_in_a_single_column(read, content):
    with pytest.raises(DataError, match="`quote: none`"):
        read(content)


def test_cells_of_several_lines_are_read_where_the_file_or_the_option_shows_them(read):
    content = 'n,home\n1,"Main St\nBern, BE"\n'
    assert read(content, quote='"')["home"] == ["Main St\nBern, BE"]
    assert read(content + '2,"Elm St\nGraz"\n')["n"] == [1, 2]
    assert read("n,home\n1,'Bern, BE'\n", quote="'")["home"] == ["Bern, BE"]


@pytest.mark.parametrize("separator", " \t,;")
@pytest.mark.parametrize("names", [("1", "2"), ("Mazda RX4", "Valiant"), ("7",)])
@pytest.mark.parametrize("top", ["", "# made in R\n"])
def test_the_row_names_that_r_writes_are_left_out(read, separator, names, top):
    cells = ['50|"f, 1"|22.5', '60|"m"|25']
    rows = "".join(f'"{name}"|{row}\n' for name, row in zip(names, cells, strict=False))
    table = read((top + '"age"|"sex"|"bmi"\n' + rows).replace("|", separator))
    expected = {"age": [50, 60], "sex": ["f, 1", "m"], "bmi": [22.5, 25]}
    assert table == {name: column[: len(names)] for name, column in expected.items()}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"x"\n"1" 2.5\n"2" 3\n', {"x": [2.5, 3]}),
        ('"x" "y"\n"1" 2,5 NA\n"2" 3,5 1\n', {"x": [2.5, 3.5], "y": [None, 1]}),
        ('"x" "y"\n"1" "u" "v"\n"2" "u" "w"\n', {"x": ["u", "u"], "y": ["v", "w"]}),
        ('"Report"\n"x","y"\n"u",1\n"v",2\n', {"x": ["u", "v"], "y": [1, 2]}),
        ("x\n1 234\n2 345\n", {"x": [1234, 2345]}),
    ],
)
def test_row_names_are_told_from_titles_and_from_thousands(read, content, expected):
    assert read(content) == expected


@pytest.mark.parametrize("separator", " \t")
def test_a_short_header_over_unquoted_rows_needs_names(read, separator):
    content = "age bmi\n1 50 22.5\n2 60 25\n".replace(" ", separator)
    with pytest.raises(DataError, match=r"line 2: 3 cells.*`names`"):
        read(content)
    assert read(content, skip_rows=1, names=["row", "age", "bmi"])["age"] == [50, 60]


@pytest.mark.parametrize(
    ("content", "options", "is_forced"),
    [
        ('a,"b\nann,x\nbob,y"\ncy,z\n', {"quote": '"'}, True),
        ("a,'b\nann,x\nbob,y'\ncy,z\n", {"quote": "'"}, True),
        ('"a","b"\n"ann","x"\n"1","bob","y"\n', {"skip_rows": 1}, True),
        ("a\nb\nann,x\nbob,y\n", {"skip_rows": 2}, True),
        ('a\tb\n1\t"x\n2\ty"\n', {"quote": "none"}, False),
    ],
)
def test_options_that_put_a_row_among_the_names_are_noticed(tmp_path, content, options, is_forced):
    (tmp_path / "t.csv").write_text(content)
    source = FileSource(tmp_path, Part(site="s", path="t.csv", read=options))
    assert source.open().has_forced_names == is_forced
