import json

import numpy as np
import patsy
import polars as pl
import pytest
from hypothesis import given, settings
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from plait.errors import DataError, InputError, PolicyError
from plait.federation import Encoding, FederatedTable
from plait.policy import GUARDED
from plait.readers import as_source
from tests.support.splits import cuts, on_tables, split

RNG = np.random.default_rng(1)
TABLE = pl.DataFrame(
    {
        "x": RNG.normal(size=60),
        "z": RNG.normal(size=60),
        "f": np.repeat(["p", "q", "r"], 20),
        "g": np.tile(["u", "v"], 30),
        "n": np.tile([10, 2, 2, 33], 15),
    }
)
GAPS = TABLE.with_columns(
    pl.when(pl.int_range(60) % 7 != 3).then("x").alias("x"),
    pl.when(pl.int_range(60) % 45 != 0).then("f").alias("f"),
)
THIRDS = [0, 20, 40, 60]


def dense(block):
    return block.toarray() if sparse.issparse(block) else block


def pooled(url, parts, *arguments, where=None, axis="rows", **options):
    """The whole matrix, and its encoding after a trip through JSON."""

    def body(table):
        x = table.where(where).matrix(*arguments, **options)
        return dense(x.collect()), x.encoding.model_dump_json()

    answers = on_tables(url, parts, body, axis=axis)
    assert len({encoding for _, encoding in answers}) == 1
    return answers[0][0], Encoding.model_validate(json.loads(answers[0][1]))


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("f + x", "intercept f=q f=r x"),
        ("f + g - 1", "f=p f=q f=r g=v"),
        ("x * f", "intercept x f=q f=r x:f=q x:f=r"),
        ("x:f", "intercept x:f=p x:f=q x:f=r"),
        ("x:f + x", "intercept x:f=q x:f=r x"),
        ("x:z + x:g", "intercept x:z x:g=u x:g=v"),
        ("x:g + f - 1", "x:g=u x:g=v f=p f=q f=r"),
        ("f * g", "intercept f=q f=r g=v f=q:g=v f=r:g=v"),
        ("g / f", "intercept g=v g=u:f=q g=v:f=q g=u:f=r g=v:f=r"),
        ("g:f - 1", "g=u:f=p g=v:f=p g=u:f=q g=v:f=q g=u:f=r g=v:f=r"),
        ("C(n)", "intercept n=10 n=33"),
        ("I(x > 0) - 1", "I(x > 0)=false|I(x > 0)=true"),
    ],
)
def test_factors_are_coded_by_the_terms_that_the_model_already_has(redis_url, formula, names):
    matrix, encoding = pooled(redis_url, split(TABLE, THIRDS), f"~ {formula}")
    assert encoding.names == names.split("|" if "|" in names else " ")
    expected = np.asarray(
        patsy.dmatrix(formula, TABLE.to_dict(as_series=False) | {"x": TABLE["x"].to_numpy()})
    )
    assert sorted(map(tuple, matrix.T)) == sorted(map(tuple, expected.T))
    np.testing.assert_array_equal(encoding.apply(TABLE), matrix)


def test_each_column_holds_what_its_name_says(redis_url):
    matrix, encoding = pooled(redis_url, split(TABLE, THIRDS), "~ x:C(n, ref=33):f + site")
    column = dict(zip(encoding.names, matrix.T, strict=True))
    expected = TABLE["x"] * (TABLE["n"] == 10) * (TABLE["f"] == "q")
    np.testing.assert_array_equal(column["x:n=10:f=q"], expected)
    np.testing.assert_array_equal(column["site=c"], np.arange(60) >= 40)


def test_a_stored_encoding_may_use_one_factor_under_two_spellings(redis_url):
    encoding = pooled(redis_url, [TABLE], "~ C(g) + g:x + z")[1]
    [again] = on_tables(redis_url, [TABLE], lambda table: table.encode(encoding).local)
    is_v, x = TABLE["g"].to_numpy() == "v", TABLE["x"].to_numpy()
    expected = np.column_stack([np.ones(60), is_v, x * ~is_v, x * is_v, TABLE["z"]])
    np.testing.assert_array_equal(again, expected)


def test_a_level_that_no_used_row_has_gets_no_column(redis_url):
    parts = split(TABLE, THIRDS)
    assert pooled(redis_url, parts, "~ f + site", where="f != 'p'")[1].names[1:] == [
        "f=r",
        "site=c",
    ]
    parts[2] = parts[2].with_columns(x=None)
    assert pooled(redis_url, parts, "~ f + x")[1].names == ["intercept", "f=q", "x"]
    with pytest.raises(InputError, match="no level 'r' in the rows used"):
        pooled(redis_url, parts, "~ C(f, ref='r') + x")


def test_a_dot_leaves_out_the_response_however_it_is_spelled(redis_url):
    assert pooled(redis_url, [TABLE], "X ~ . - F - g")[1].names == ["intercept", "z", "n"]
    with pytest.raises(DataError, match="zz"):
        pooled(redis_url, [TABLE], "x ~ . - zz")


@pytest.mark.parametrize("as_sparse", [False, True])
@settings(max_examples=6)
@given(bounds=cuts(60))
def test_imputing_and_scaling_are_those_of_the_pooled_table(redis_url, as_sparse, bounds):
    options = {"missing": "impute", "scale": True, "center": not as_sparse, "sparse": as_sparse}
    matrix, encoding = pooled(redis_url, split(GAPS, bounds), ["x", "f"], **options)
    filled = GAPS["f"].fill_null("q").to_numpy()[:, None] == ["p", "q", "r"]
    expected = np.hstack([SimpleImputer().fit_transform(GAPS.select("x").to_numpy()), filled])
    expected = StandardScaler(with_mean=not as_sparse).fit_transform(expected)
    np.testing.assert_allclose(matrix, expected, atol=1e-12)
    np.testing.assert_allclose(dense(encoding.apply(GAPS.to_dicts())), expected, atol=1e-12)
    again = on_tables(redis_url, split(GAPS, THIRDS), lambda t: t.encode(encoding).collect())
    np.testing.assert_allclose(dense(again[0]), expected, atol=1e-12)


def test_a_sparse_part_stays_sparse_through_filter_label_and_scale(redis_url):
    whole = RNG.normal(size=(30, 4)) * (RNG.random((30, 4)) < 0.5)
    whole[:, 0], whole[4, 2] = np.arange(30), np.nan

    def body(table):
        x = table.where("x1 >= 3").matrix(label="x1", scale=True, missing="impute")
        return x.collect().toarray(), x.like(x.label).collect(), x.encoding

    matrix, label, encoding = on_tables(
        redis_url, split(sparse.csr_array(whole), [0, 9, 30]), body
    )[0]
    expected = SimpleImputer().fit_transform(whole[3:, 1:])
    np.testing.assert_allclose(matrix, expected / expected.std(axis=0))
    np.testing.assert_allclose(encoding.apply(sparse.csr_array(whole[3:])).toarray(), matrix)
    assert label.tolist() == list(range(3, 30))


@pytest.mark.parametrize(
    ("options", "edges"),
    [
        ({"bins": {"x": [-1, 0.5]}}, [-1, 0.5]),
        ({"bins": {"x": 3}}, np.histogram_bin_edges(TABLE["x"], 3)[1:-1]),
        ({"bins": {"x": 3}, "binning": "count"}, np.quantile(TABLE["x"], [1 / 3, 2 / 3])),
    ],
)
def test_bins_are_agreed_over_the_pooled_column(redis_url, options, edges):
    matrix, encoding = pooled(redis_url, split(TABLE, [0, 0, 1, 60]), ["x"], **options)
    np.testing.assert_array_equal(matrix, np.eye(3)[np.digitize(TABLE["x"], edges)])
    np.testing.assert_array_equal(encoding.apply({"x": [-99, 99]}), [[1, 0, 0], [0, 0, 1]])
    assert encoding.names[0].startswith("x=[-inf, -")


def test_new_rows_with_gaps_or_unseen_levels(redis_url):
    encoding = pooled(redis_url, [TABLE], "~ f + z + offset(log(n))")[1]
    rows = [{"f": None, "z": 1, "n": 1}, {"f": "new", "z": 2, "n": np.e}]
    with pytest.raises(DataError, match="'f' has a level that the model has not seen"):
        encoding.apply(rows)
    gap, unseen = encoding.apply(rows, unknown="ignore")
    assert np.isnan(gap.sum())
    assert unseen.tolist() == [1, 0, 0, 2]
    np.testing.assert_allclose(encoding.offset(rows), [0, 1])


def test_a_list_of_columns_never_loses_rows_unasked(redis_url):
    with pytest.raises(DataError, match=r"site 'a'.*x is missing"):
        pooled(redis_url, [GAPS], ["x"])


def test_label_and_weights_belong_to_the_rows_that_are_kept(redis_url):
    def body(table):
        x = table.where("z > -1").matrix(["x"], label="f", weights="n - 2", missing="drop")
        return np.column_stack([x.local, x.label, x.weights]), x.counts

    answers = on_tables(redis_url, split(GAPS, THIRDS), body)
    chosen = GAPS.filter(pl.col("z") > -1, pl.col("n") != 2)
    expected = chosen.drop_nulls().select("x", pl.col("f").rank("dense") - 1, pl.col("n") - 2)
    np.testing.assert_array_equal(np.vstack([rows for rows, _ in answers]), expected.to_numpy())
    assert sum(count.filtered for count in answers[0][1]) == 60 - len(chosen)
    assert sum(count.incomplete for count in answers[0][1]) == len(chosen) - len(expected)


def by_columns(table):
    keyed = table.with_columns(id=pl.format("p{}", pl.int_range(60)))
    return [keyed.select("id", *names) for names in (["x", "g"], ["f", "z"], ["n"])]


def test_a_table_split_by_columns_gives_the_same_matrix(redis_url):
    options = {"where": "z > -1 and n < 30", "missing": "drop", "center": True, "label": "n"}
    expected, agreed = pooled(redis_url, [GAPS], ["z", "x", "f", "g"], **options)
    matrix, encoding = pooled(
        redis_url, by_columns(GAPS), ["z", "x", "f", "g"], axis="columns", key="id", **options
    )
    assert encoding.names == agreed.names
    np.testing.assert_allclose(matrix, expected, atol=1e-14)


def test_rows_that_do_not_match_are_found_without_showing_a_key(redis_url):
    parts = by_columns(TABLE)
    parts[2] = parts[2][[*range(37), 38, 37, *range(39, 60)]]
    with pytest.raises(DataError, match=r"do not match.*site 'a'.*38.*site 'c'") as caught:
        pooled(redis_url, parts, axis="columns", key="id")
    assert "p3" not in str(caught.value)
    with pytest.raises(InputError, match="no one part holds all of 'x', 'z'"):
        pooled(redis_url, parts, ["x"], axis="columns", where="x > z")


@pytest.mark.parametrize(
    ("request_", "rule"),
    [
        (lambda t: t.where("x > 1").matrix(["x"]), "min_rows"),
        (lambda t: t.matrix(["x"], weights="x > 1"), "min_rows"),
        (lambda t: t.matrix("~ C(x)"), "min_level_count"),
        (lambda t: t.matrix(f"~ I(1 * (x == {TABLE['x'][0]}))"), "min_level_count"),
        (lambda t: t.matrix("~ x * z * g * C(n)"), "max_parameters_per_row"),
        (lambda t: t.matrix(["x"], bins={"x": 2}), "row_level"),
    ],
)
def test_a_guarded_site_refuses_what_would_single_out_rows(redis_url, request_, rule):
    with pytest.raises(PolicyError, match=f"site '[ab]'.*`{rule}`"):
        on_tables(redis_url, split(TABLE, [0, 30, 60]), request_, policy=GUARDED)


def test_only_a_part_with_that_format_is_an_edge_list(tmp_path):
    (path := tmp_path / "g").write_text("1 2\n")
    sources = [as_source(path, {"format": "edges"}), as_source(path), as_source(TABLE)]
    found = [FederatedTable(None, source, GUARDED).is_edge_list for source in sources]
    assert found == [True, False, False]


def test_a_stored_encoding_is_no_way_round_the_rule_on_rare_levels(redis_url):
    encoding = pooled(redis_url, [TABLE], ["f"])[1]
    with pytest.raises(PolicyError, match="min_level_count"):
        on_tables(redis_url, [TABLE[:41]], lambda table: table.encode(encoding), policy=GUARDED)
