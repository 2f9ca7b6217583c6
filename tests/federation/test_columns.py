import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import DataError, PolicyError
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.levels import count_levels
from plait.federation.schema.columns import Columns
from plait.policy import GUARDED, OPEN, Policy
from plait.readers import FileSource
from plait.spec.part import Part
from tests.support.ranks import run_ranks


class Recorder:
    """A group that notes what its rank sends."""

    def __init__(self, group, sent):
        self.rank, self.size, self._group, self._sent = group.rank, group.size, group, sent
        self.note_reveal = group.note_reveal

    def all_reduce(self, value, **options):
        self._sent.append(value.tolist())
        return self._group.all_reduce(value, **options)

    def meet(self, purpose, value):
        self._sent.append(value)
        return self._group.meet(purpose, value)


@pytest.fixture
def sent():
    return []


@pytest.fixture
def agree(redis_url, tmp_path, sent):
    """Save one file for each site, and return what `use` makes of each rank's columns."""

    def agree(files, use, policy=OPEN, axis="rows", **read):
        for rank, content in enumerate(files):
            if isinstance(content, dict):
                pl.DataFrame(content).write_parquet(tmp_path / f"f{rank}")
            else:
                (tmp_path / f"f{rank}").write_text(content)

        def body(group):
            part = Part(site=f"s{group.rank}", path=f"f{group.rank}", read=read)
            gate = Gate(Recorder(group, sent), part.site, policy)
            return use(Columns(gate, FileSource(tmp_path, part), axis))

        return run_ranks(redis_url, len(files), body)

    return agree


def levels_of(name):
    return lambda columns: columns._gate.union({name: count_levels(columns.frame([name])[name])})[
        name
    ]


def test_sites_agree_whatever_their_spelling_order_and_format(agree):
    files = [
        "",
        "Age,cp,sex\n40,1.0,f\n50,2.0,\n",
        "SEX ;CP;age\n;1;60,5\n",
        {"cp": [3], "age": [None], "sex": [float("nan")]},
        "other\n",
    ]
    frames = agree(files, lambda columns: columns.frame(["age", "cp", "sex"]))
    assert pl.concat(frames).rows() == [
        (40, 1, "f"),
        (50, 2, None),
        (60.5, 1, None),
        (None, 3, None),
    ]
    assert agree(files, lambda c: (c.names, c.rows))[0] == (["Age", "cp", "sex"], [0, 2, 1, 1, 0])
    assert agree(files, levels_of("cp")) == [{1: 2, 2: 1, 3: 1}] * 5


def test_codes_at_one_site_make_the_column_text_at_all(agree):
    files = ["c,n\n001,1\n", "c,n\n01,1\n", "c,n\n1,1\n", {"c": [1.0], "n": [1]}]
    assert agree(files, levels_of("c"))[0] == {"001": 1, "01": 1, "1": 2}


def test_booleans_meet_zeros_and_ones_as_numbers(agree):
    files = ["b,n\nTRUE,1\n", {"b": [False], "n": [1]}, "b,n\n1,1\n"]
    assert agree(files[:2], lambda c: c.types(["b"]))[0] == {"b": "boolean"}
    assert agree(files, levels_of("b"))[0] == {0: 1, 1: 2}


@settings(max_examples=25)
@given(
    cells=st.lists(st.sampled_from(["", "1", "1.0", "2.5", "01", "a", "NA", "?"]), max_size=8),
    cuts=st.lists(st.integers(0, 8), min_size=2, max_size=2).map(sorted),
)
def test_how_the_rows_are_split_changes_nothing(agree, cells, cuts):
    def outcome(pieces):
        files = ["v,n\n" + "".join(f"{cell},1\n" for cell in piece) for piece in pieces]
        try:
            return pl.concat(agree(files, lambda columns: columns.frame(["v"])))["v"].to_list()
        except DataError as error:
            return str(error).partition("column 'v'")[2]

    assert outcome([cells[: cuts[0]], cells[slice(*cuts)], cells[cuts[1] :]]) == outcome([cells])


@pytest.mark.parametrize(
    ("files", "read", "message"),
    [
        (
            ["a,b\n1,1\n2,1\n", "a,b\nsecret,1\n"],
            {},
            "site 's1', f1, line 2, column 'a'.*`missing`",
        ),
        (["a,b\n1,1\n", "aa,b\n1,1\n"], {}, "site 's1', f1: no column 'a'.*did you mean 'aa'"),
        (["a,b\n1,1\n", "1,1\n"], {}, "site 's1', f1: no column 'a'.*`names`"),
        (["b\n1\n", "b\n1\n"], {}, "the dataset has no column 'a'"),
        (["a\n" + "1\n" * 10, "a,b\n" + "secret,1\n" * 11], {}, "'s0'.*numbers here.*'s1'"),
        (["a,chol\n1,0\n"], {"missing": {"col": ["0"]}}, "names 'col'.*did you mean 'chol'"),
    ],
)
def test_a_disagreement_names_its_place_and_sends_no_cell(agree, sent, files, read, message):
    with pytest.raises(DataError, match=message):
        agree(files, lambda columns: columns.frame(["a"]), **read)
    assert "secret" not in repr(sent)


def test_a_column_of_words_tells_nothing_of_its_odd_word(agree, sent):
    def messages(odd, line):
        cells = ["not detected"] * 30 + ["pending"] * 30
        cells[line] = odd
        sent.clear()
        files = ["hiv,n\n" + "".join(f"{cell},1\n" for cell in cells)]
        assert agree(files, lambda c: c.types(["hiv"]), GUARDED) == [{"hiv": "text"}]
        return list(sent)

    plain = messages("pending", 0)
    for line, odd in enumerate(["detected", "true", "inf", "None", "?", "2024-01-31", ""]):
        assert messages(odd, 7 * line) == plain


@pytest.mark.parametrize(
    ("files", "sums"),
    [
        (["a" * 20 + "5", "a" * 20], []),
        (["a" * 20 + "5", "a" + "5" * 9], [[-8], [19]]),
    ],
)
def test_counts_are_added_only_where_sites_lean_different_ways(agree, sent, files, sums):
    files = ["v,n\n" + "".join(f"{cell},1\n" for cell in cells) for cells in files]
    assert agree(files, lambda c: c.types(["v"]), GUARDED)[0] == {"v": "text"}
    told = [message for message in sent if isinstance(message, list)]
    assert sorted(m for m in told if {type(value) for value in m} != {bool}) == sums


def test_a_fault_in_an_unused_column_shows_in_the_schema_only(agree):
    files = ["a,b\n1,1\n2,2\n", "a,b,c\n3,oops,1\n"]
    assert agree(files, lambda columns: columns.frame(["a"])["a"].to_list()) == [[1, 2], [3]]
    a, b, c = agree(files, Columns.schema)[0]
    assert a == {"name": "a", "type": "number"}
    assert (b["type"], c["type"]) == (None, None)
    assert "f1, line 2" in b["problem"]


def test_what_was_detected_is_shown_for_each_part(agree):
    first, second = agree(["Title\na;b\n1,5;2\n", {"a": [1], "b": [2]}], Columns.detected)[0]
    assert first["files"] == [
        {"file": "f0", "format": "csv", "separator": ";", "decimal": ",", "encoding": "utf-8"}
        | {"header": True, "skip_rows": 1}
    ]
    assert (second["site"], second["rows"], second["files"][0]["format"]) == ("s1", 1, "parquet")


@pytest.mark.parametrize(("file", "rounds"), [("a,b\n1,2\n", 2), ({"a": [1.0], "b": [2.0]}, 1)])
def test_agreement_takes_few_rounds(agree, sent, file, rounds):
    agree([file], lambda c: (c.frame(["a", "b"]), c.sparse(["b"]), c.types(["A"]), c.names))
    assert len(sent) == rounds


def test_sparse_parts_agree_on_the_widest_width(agree):
    files = ["1 1:2\n-1\n", "", "1 3:5\n", "label,x1,x2,x3\n-1,0,7,0\n"]
    blocks = agree(files, lambda columns: columns.sparse(columns.names))
    rows = [row for block in blocks for row in block.toarray().tolist()]
    assert rows == [[1, 2, 0, 0], [-1, 0, 0, 0], [1, 0, 0, 5], [-1, 0, 7, 0]]


def test_parts_that_are_all_sparse_heed_names_and_the_rule_on_columns(agree):
    files, policy = ["1 1:2\n", "-1 3:5\n"], Policy(min_rows=0, columns=["x3", "label"])
    blocks = agree(files, lambda columns: columns.sparse(["X3", "label"]), policy)
    assert [block.toarray().tolist() for block in blocks] == [[[0, 1]], [[5, -1]]]
    with pytest.raises(PolicyError, match="'x1' is not among the allowed columns"):
        agree(files, lambda columns: columns.sparse(["x1"]), policy)
    with pytest.raises(DataError, match="no column 'x4'"):
        agree(files, lambda columns: columns.sparse(["x4"]))


def test_a_sparse_label_can_be_declared_text(agree):
    found = agree(["1 1:2\n", "-1 2:1\n"], levels_of("label"), types={"label": "text"})
    assert found[0] == {"-1": 1, "1": 1}


def test_parts_split_by_columns_load_what_they_hold(agree):
    files = ["id,a\n1,u\n2,v\n", "ID,b\n1,5\n2,6\n"]
    left, right = agree(files, lambda c: (c.held(), c.frame(c.names).rows()), axis="columns")
    assert left == (["id", "a"], [(1, "u"), (2, "v")])
    assert right == (["id", "b"], [(1, 5), (2, 6)])
    with pytest.raises(DataError, match=r"same rows.*has 2 and site 's1', f1 has 1"):
        agree([files[0], "b\n1\n"], lambda columns: columns.names, axis="columns")


def test_a_rare_level_is_refused_before_its_name_is_sent(agree, sent):
    common = "v,n\n" + "a,1\n" * 10
    with pytest.raises(PolicyError, match=r"site 's1'.*min_level_count") as caught:
        agree([common, common + "secret,1\n" * 2], levels_of("v"), GUARDED)
    assert "secret" not in repr(sent) + str(caught.value)
    assert agree([common, "", common + "b,1\n" * 3], levels_of("v"), GUARDED)[0] == {
        "a": 20,
        "b": 3,
    }


@pytest.mark.parametrize(
    ("rules", "rule"),
    [({"min_rows": 3}, "min_rows"), ({"files": ["f9"]}, "files"), ({"columns": ["b"]}, "columns")],
)
def test_the_policy_limits_rows_files_and_columns(agree, rules, rule):
    with pytest.raises(PolicyError, match=f"site 's0'.*`{rule}`"):
        agree(["a,b\n1,2\n"], lambda c: c.frame(["A"]), Policy(**{"min_rows": 0} | rules))


def test_columns_that_a_policy_hides_are_not_listed(agree):
    assert agree(["a,b\n1,2\n"], lambda c: c.names, Policy(min_rows=0, columns=["B"])) == [["b"]]


def test_too_many_levels_are_refused(agree):
    with pytest.raises(DataError, match="column 'v': more than the limit of 10,000 levels"):
        agree([{"v": [f"n{n}" for n in range(10_001)]}], levels_of("v"))
