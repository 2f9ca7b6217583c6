import gzip

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import DataError, PolicyError
from plait.policy import GUARDED, OPEN
from plait.readers import FileSource, MemorySource
from plait.readers.edges import read_edges
from plait.spec.part import Part

PLAIN = [("1", "2", 1), ("2", "03", 1)]
WEIGHTED = [("a", "b", 2.5), ("b", "c", 1)]


def listed(edges):
    weights = np.ones(len(edges.sources)) if edges.weights is None else edges.weights
    ends = (edges.nodes.gather(end) for end in (edges.sources, edges.targets))
    return list(zip(*ends, weights, strict=True))


def read(folder, content, *, shares=1, weighted=True, policy=OPEN, **options):
    if content is not None:
        (folder / "g").write_bytes(content if isinstance(content, bytes) else content.encode())
    parts = [Part(site="s", path="g", read=options, share=n, shares=shares) for n in range(shares)]
    sources = [FileSource(folder, part) for part in parts]
    return [edge for source in sources for edge in listed(read_edges(source, policy, weighted))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 2\n2 03", PLAIN),
        ("  1 \t 2 \n\n2\t03\n", PLAIN),
        ("# Nodes: 3\r\n# From\tTo\r\n1\t2\r\n% more\r\n2\t03\r\n", PLAIN),
        ("\ufeffsource,target\n1,2\n2, 03\n", PLAIN),
        ("paper cites\n1 2\n2 03\n", PLAIN),
        ("From Node\tTo Node\n1\t2\n2\t03\n", PLAIN),
        ("the hub\t1\n1\t2\n2\t03\n", [("the hub", "1", 1), *PLAIN]),
        ("1 2 {}\n2 03 {}\n", PLAIN),
        ("1,2,{}\n2,03,{}\n", PLAIN),
        ("1 2 # the first\n2 03\n", PLAIN),
        ("from;to;time\n1;2;1700000000\n2;03;1700000001\n", PLAIN),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n2 03\n", PLAIN),
        (gzip.compress(b"1 2\n2 03\n", mtime=0), PLAIN),
        ("a b 2.5\nb c\n", WEIGHTED),
        ("a b 25e-1 1700000000\nb c 1 1700000001\n", WEIGHTED),
        ("a b {'colour': 'dark, red', 'weight': 2.5}\nb c {}\n", WEIGHTED),
        ("a b {'weight': np.float64(2.5)}\nb c {'kind': 1}\n", WEIGHTED),
        ("Target,Source,Type,Weight\nb,a,Directed,2.5\nc,b,Directed,1\n", WEIGHTED),
        (",u,v,weight\n0,a,b,2.5\n1,b,c,1\n", WEIGHTED),
        ('"from" "to" "w"\n"a" "b" 2.5\n"b" "c" 1\n', WEIGHTED),
        ("u v\nv w\n", [("u", "v", 1), ("v", "w", 1)]),
        ("a a\na b\na b\n", [("a", "a", 1), ("a", "b", 1), ("a", "b", 1)]),
        ("New York\tSão Paulo\nNA\tnull\n", [("New York", "São Paulo", 1), ("NA", "null", 1)]),
        ('"Doe, J.","the ""A"" team"\nC#,#1\n', [("Doe, J.", 'the "A" team', 1), ("C#", "#1", 1)]),
        ('x,y "q"\n東京 #tag\n1.0 1\n', [("x,y", '"q"', 1), ("東京", "#tag", 1), ("1.0", "1", 1)]),
        ("gene1,gene2\na,b\n", [("a", "b", 1)]),
        ("Protein A\tProtein B\na\tb\n", [("a", "b", 1)]),
        ("user1 user2\nuser3 user4\n", [("user1", "user2", 1), ("user3", "user4", 1)]),
        ("from,to\nann,#a\n#a,#b\n# note\n", [("ann", "#a", 1), ("#a", "#b", 1)]),
        ("%2a b 2\n# note\nb %2a\n", [("%2a", "b", 2), ("b", "%2a", 1)]),
        ("#source,target\n#made,by,my,script\na,b\n", [("a", "b", 1)]),
        ("#7 8\n1 2\n2 03\n", PLAIN),
        ("", []),
        ("# nothing\n", []),
        ("source,target\n", []),
    ],
)
def test_edge_lists_are_read_as_people_have_them(tmp_path, content, expected):
    assert read(tmp_path, content) == expected
    assert read(tmp_path, content, shares=3) == expected


@pytest.mark.parametrize(
    ("content", "line", "option", "edges_if_true", "edges_if_false"),
    [
        ("ann,bob\n#cats,bob\n", 2, "comments", 1, 2),
        ("#cats ann 2\n#dogs bob 1\n", 1, "comments", 0, 2),
        ("#cats,ann\n#dogs,bob\n", 1, "comments", 0, 2),
        ("a b\n" * 300 + "%c d\n", 301, "comments", 300, 301),
        ("source,target\nsource,a\na,target\n", 1, "header", 2, 3),
    ],
    ids=range(5),
)
def test_a_line_that_may_be_an_edge_is_never_dropped_in_silence(
    tmp_path, content, line, option, edges_if_true, edges_if_false
):
    with pytest.raises(DataError, match=f"g, line {line}: this may be.*`{option}`"):
        read(tmp_path, content, shares=2)
    assert len(read(tmp_path, content, **{option: True})) == edges_if_true
    assert len(read(tmp_path, content, **{option: False})) == edges_if_false


def test_a_first_edge_that_may_be_a_header_gets_one_warning(tmp_path, caplog):
    content = "regulator,gene\nTP53,oncogene\nATM,TP53\n"
    read(tmp_path, content, header=False)
    read(tmp_path, content + "ATM,gene\n")
    assert caplog.messages == []
    assert len(read(tmp_path, content, shares=2)) == 3
    (warning,) = caplog.messages
    assert "g, line 1" in warning
    assert "`header: true`" in warning
    assert "regulator" not in warning


def test_options_neither_drop_an_edge_nor_rescale_a_weight(tmp_path):
    assert read(tmp_path, "%%MatrixMarket\n3 3 2\n1 2\n2 03\n", skip_rows=2) == PLAIN
    assert read(tmp_path, "1 2\n2 03\nthe end\n\n", skip_footer=1) == PLAIN
    assert read(tmp_path, "a;b;1.250\n", decimal=",") == [("a", "b", 1250)]
    assert read(tmp_path, '"a",b\n', quote="none") == [('"a"', "b", 1)]
    assert read(tmp_path, "a b 2,5\nb c 1,0\n", decimal=",") == WEIGHTED
    with pytest.raises(DataError, match="line 1: the weight"):
        read(tmp_path, "a b 2,5\nb c 1,0\n")


def test_read_options_win_over_detection(tmp_path):
    assert read(tmp_path, "from to\n", header=False) == [("from", "to", 1)]
    assert read(tmp_path, "x y\na b 2.5\nb c\n", skip_rows=1, format="edges") == WEIGHTED
    assert read(tmp_path, "a:b:2,5\nb:c:1\nend\n", separator=":", decimal=",", skip_footer=1) == (
        WEIGHTED
    )
    assert read(tmp_path, "2.5 b a\n1 c b\n", names=["weight", "target", "source"]) == WEIGHTED
    assert read(tmp_path, "1 2 cites\n2 03 -4\n", weighted=False) == PLAIN


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("secret", "an edge needs a source and a target"),
        ("secret|b|-1", "the weight is negative"),
        ("a|b|secret", "the weight is not a finite number"),
        ("a|b|nan", "the weight is not a finite number"),
        ("a|b|inf", "the weight is not a finite number"),
        ("a|b|{'weight': -2}", "the weight is negative"),
        ("a|b|1|secret", "the line has too many fields"),
    ],
)
@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_a_bad_line_is_refused_by_place_and_never_quoted(tmp_path, line, reason, separator):
    content = f"# c\r\nx|y\r\n\r\ny|z\r\n{line}\r\nz|x\r\n".replace("|", separator)
    with pytest.raises(DataError) as caught:
        read(tmp_path, content, shares=2)
    assert str(caught.value) == f"site 's', g, line 5: {reason}"


def test_a_line_is_counted_from_the_files_start_in_any_block_and_share(tmp_path):
    with pytest.raises(DataError, match="line 24001: an edge needs"):
        read(tmp_path, f"{'a' * 50} {'b' * 50}\n" * 24_000 + "c\n", shares=2)


names = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=5).filter(
    lambda name: name == name.strip(" ") and "{" not in name
)


@settings(max_examples=30)
@given(st.lists(st.tuples(names, names, st.integers(0, 9)), max_size=8), st.integers(1, 4))
def test_any_ids_come_back_intact_from_csv(tmp_path_factory, edges, shares):
    folder = tmp_path_factory.mktemp("edges")
    table = pl.DataFrame(edges, ["source", "target", "weight"], orient="row")
    assert read(folder, table.write_csv(quote_style="always"), shares=shares, header=True) == edges


def test_tables_and_folders_hold_edges_too(tmp_path):
    big = str(2**62 + 1)
    pl.DataFrame({"dst": [2, 3], "src": [int(big), 2]}).write_parquet(tmp_path / "g")
    assert read(tmp_path, None, shares=2) == [(big, "2", 1), ("2", "3", 1)]
    table = {"u": ["a", "b"], "v": ["b", "c"], "weight": [2.5, 1]}
    assert listed(read_edges(MemorySource(table, "s"), OPEN)) == WEIGHTED
    assert listed(read_edges(MemorySource(np.array([[1, 2]]), "s"), OPEN)) == [("1", "2", 1)]
    with pytest.raises(DataError, match="row 2: the weight is negative"):
        read_edges(MemorySource(table | {"weight": [1, -1]}, "s"), OPEN)
    (tmp_path / "many").mkdir()
    (tmp_path / "many" / "1.csv").write_text("source,target\n1,2\n")
    (tmp_path / "many" / "2.txt").write_text("2 03\n")
    source = FileSource(tmp_path, Part(site="s", path="many"))
    assert listed(read_edges(source, OPEN)) == PLAIN
    assert source.files_read == ["many/1.csv", "many/2.txt"]


@pytest.mark.parametrize(
    ("rule", "policy"),
    [
        ("row_level", GUARDED),
        ("files", OPEN.model_copy(update={"files": ("other",)})),
        ("columns", OPEN.model_copy(update={"columns": ("source",)})),
        ("min_rows", OPEN.model_copy(update={"min_rows": 3})),
    ],
)
def test_the_sites_policy_holds_for_edges(tmp_path, rule, policy):
    with pytest.raises(PolicyError, match=f"`{rule}`"):
        read(tmp_path, "source,target\n1,2\n2,3\n", policy=policy)
