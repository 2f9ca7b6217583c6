"""A value has one meaning, whichever format stored it and however a site spells it."""

import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from plait.errors import DataError, InputError
from plait.federation.design.encoding import Coded, Encoding
from plait.federation.table import FederatedTable
from plait.policy import GUARDED, OPEN
from plait.readers import as_source
from tests.support.ranks import run_ranks
from tests.support.workbooks import ods, xls, xlsx


@pytest.fixture
def at_sites(redis_url, tmp_path):
    """What `use` makes of each site's table. A part is a CSV's text, a path or a frame."""

    def at_sites(parts, use, policy=OPEN, **read):
        def body(group):
            part = parts[group.rank]
            if isinstance(part, str):
                (part := tmp_path / f"{group.rank}.csv").write_text(parts[group.rank])
            return use(FederatedTable(group, as_source(part, read, f"s{group.rank}"), policy))

        return run_ranks(redis_url, len(parts), body)

    return at_sites


@pytest.fixture
def kept(at_sites):
    """The positions of the rows that pass at each site, and the warnings."""

    def kept(parts, where, **options):
        def use(table):
            return np.flatnonzero(table.where(where).mask()).tolist(), table.gate.warnings

        found = at_sites(parts, use, **options)
        return [rows for rows, _ in found], " | ".join(found[0][1])

    return kept


def csv(**columns):
    rows = zip(*columns.values(), strict=True)
    return f"n,{','.join(columns)}\n" + "".join(f"1,{','.join(map(str, row))}\n" for row in rows)


def in_every_format(folder, values):
    """One column `v` of decimals: as files of every format, and as frames in memory."""
    floats = pl.Series("v", list(map(float, values)))
    stored = [floats, floats.cast(pl.Float32), pl.Series("v", values, pl.Decimal(7, 2))]
    stored.append(pl.Series("v", values, pl.Decimal(38, 18)))
    if all(value % 1 == 0 for value in values):
        stored += [floats.cast(pl.Int64), floats.cast(pl.Int32)]
    parts = [csv(v=values), csv(v=floats), "n;v\n" + csv(v=values)[4:].translate({44: 59, 46: 44})]
    for at, column in enumerate(stored):
        column.to_frame().write_parquet(path := folder / f"{at}.parquet")
        parts.append(path)
    parts.append("".join(f'{{"v": {value}}}\n' for value in values))
    for save in (xlsx, xls, ods):
        (path := folder / save.__name__).write_bytes(save({"S": [["v"], *([v] for v in floats)]}))
        parts.append(path)
    for precision in ("f4", "f8"):
        frame = pd.DataFrame({"v": floats.to_numpy().astype(precision)})
        frame.to_stata(path := folder / f"{precision}.dta", write_index=False)
        parts.append(path)
    for write in (pyreadstat.write_sav, pyreadstat.write_xport):
        write(frame, path := folder / write.__name__)
        parts.append(path)
    with closing(sqlite3.connect(path := folder / "v.sqlite")) as database:
        frame.to_sql("t", database, index=False)
        parts.append(path)
    np.save(path := folder / "v.npy", floats.to_numpy().astype([("v", ">f4")]))
    singles = stored[1].to_numpy()
    columns = [singles, list(singles), pd.Series(singles, dtype="Float32"), values]
    return [*parts, path, stored[1].to_frame(), *({"v": column} for column in columns)]


@pytest.mark.parametrize("seed", range(4))
def test_conditions_markers_and_levels_are_the_same_in_every_format(at_sites, tmp_path, seed):
    rng = np.random.default_rng(seed)
    pool = rng.integers(-999, 9999, 6) * [1, 10, 10, 100][seed]
    values = [Decimal(int(cents)).scaleb(-2) for cents in [*pool, *rng.choice(pool, 10)]]
    marker, edge, other = values[:3]
    present = [value for value in values if value != marker]
    parts = in_every_format(tmp_path, values)
    conditions = {
        f"v >= {edge}": lambda v: v >= edge,
        f"v > {edge}": lambda v: v > edge,
        f"v != {edge}": lambda v: v != edge,
        f"v in [{edge}, {other}]": lambda v: v in (edge, other),
    }

    def use(table):
        masks = [table.where(condition).mask().tolist() for condition in conditions]
        levels = table.matrix("~ C(v)").encoding.variables[0].levels
        mean = np.mean(table.matrix("~ v - 1").local)
        return masks, levels, mean, table.frame(["v"])["v"].drop_nulls().to_list()

    for masks, levels, mean, read in at_sites(parts, use, missing=[str(marker)]):
        assert masks == [[v != marker and test(v) for v in values] for test in conditions.values()]
        assert levels == tuple(sorted(map(float, set(present))))
        assert mean == pytest.approx(float(sum(present) / len(present)), abs=1e-5)
        assert read == list(map(float, present))

    options = {"missing": [str(marker)], "types": {"v": "category"}}
    as_text = at_sites(parts, lambda table: table.frame(["v"])["v"].drop_nulls(), **options)
    expected = Counter(f"{value.normalize():f}" for value in present)
    assert [Counter(column) for column in as_text] == [expected] * len(parts)


def test_half_floats_and_rounded_markers_keep_their_meaning(kept):
    halves = np.array([(5.6,), (5.7,), (4096,)], [("v", "f2")])
    assert kept([halves], "v in [5.7, 4096]")[0] == [[1, 2]]
    single = {"v": np.array([99999999, 1], "f4")}
    assert kept([single], "is_missing(v)", missing=[99999999])[0] == [[0]]


def test_long_decimal_ids_stay_apart(at_sites):
    ids = pl.Series(
        "id", list(map(Decimal, [2**53, 2**53 + 1, 10**30])), pl.Decimal(38, 0)
    ).to_frame()
    frames = at_sites([ids, csv(id=[2**53 + 1])], lambda table: table.frame(["id"]))
    assert pl.concat(frames)["id"].to_list() == list(map(str, [*ids["id"], 2**53 + 1]))


def test_an_older_model_still_finds_its_widened_levels():
    dose = Coded(name="v", source="v", levels=(float(np.float32(0.1)), 2.0))
    encoding = Encoding(types={"v": "number"}, variables=(dose,), terms=(((0, 0),),))
    assert encoding.apply({"v": np.array([2, 0.1], "f4")}).tolist() == [[0, 1], [1, 0]]


def test_a_level_of_a_decimal_column_is_found_with_or_without_its_last_zeros(kept):
    doses = pl.DataFrame({"v": [Decimal("2.50"), Decimal("5.00")]})
    for literal in ("2.5", "2.50"):
        assert kept([doses], f"v == '{literal}'", types={"v": "text"}) == ([[0]], "")
    older = Coded(name="v", source="v", levels=("2.50", "5.00"))
    encoding = Encoding(types={"v": "text"}, variables=(older,), terms=(((0, 0),),))
    assert encoding.apply(doses).tolist() == [[1, 0], [0, 1]]


VISITS = [
    ["25.12.2023", "02.02.2024", "15.06.2024"],
    ["25/12/2023", "2/2/2024", "15/6/2024"],
    ["12/25/2023", "02/02/2024", "06/15/2024"],
    ["2023-12-25", "2024-02-02", "2024-06-15"],
    ["25 Dec 2023", "2 Feb 2024", "15 June 2024"],
]


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("visit >= '2024-01-01'", [1, 2]),
        ("'2024-01-01' <= visit < '2024-06-15'", [1]),
        ("visit == '2024-02-02'", [1]),
        ("visit not in ['2023-12-25', '2024-06-15']", [1]),
        ("visit >= '2024'", [1, 2]),
        ("visit < left", [0]),
        ("visit == left", [1]),
        ("ifelse(n > 0, visit, '2020-01-01') > left", [2]),
    ],
)
@pytest.mark.parametrize("sites", [slice(0, 1), slice(None)], ids=["one", "all"])
def test_dates_compare_as_dates_in_each_sites_format(kept, where, rows, sites):
    left = ["01/13/2024", "02/02/2024", "01/20/2024"]
    parts = [csv(visit=visits, left=left) for visits in VISITS[sites]]
    assert kept(parts, where) == ([rows] * len(parts), "")


def test_sites_with_different_date_formats_share_their_levels(at_sites):
    def use(table):
        return table.columns.types(["visit"]), table.frame(["visit"])["visit"].to_list()

    parts = [csv(visit=visits) for visits in VISITS]
    assert at_sites(parts, use) == [({"visit": "text"}, VISITS[3])] * 5
    assert at_sites(parts[:1], use, types={"visit": "date"}) == [({"visit": "date"}, VISITS[3])]


@pytest.mark.parametrize(
    ("cells", "where", "rows", "warning"),
    [
        (["2024-01-31 08:30", "2024-02-01 0:00"], "v <= '2024-01-31'", [0], "times of day"),
        (["2024-01-31 8:30", "2024-01-31 10:00"], "v > '2024-01-31 09:00'", [1], ""),
        (["2024-01-01T00:30+01:00"], "v < '2024-01-01 00:00'", [0], "in UTC"),
        (["2024-01-31 08:30", "2024-02-01 0:00"], "'2024-01-31' <= v < '2024-02-01'", [0], ""),
        (["pending", "31.01.2024"], "v != '2024-01-31'", [0], ""),
        (["9:30", "10:15"], "v < '10:00'", [], "in order as text"),
        (["I", "III"], "v > 'II'", [1], ""),
    ],
)
def test_a_comparison_says_what_it_assumed(kept, cells, where, rows, warning):
    found, warnings = kept([csv(v=cells)], where)
    assert found == [rows]
    assert warning in warnings if warning else not warnings


def test_two_digit_years_need_a_format_and_come_with_a_warning(kept):
    parts, where = [csv(v=["01/02/23", "01/02/24"])], "v >= '2024-01-01'"
    with pytest.raises(DataError, match=r"line 2, column 'v'.*two-digit year"):
        kept(parts, where)
    rows, warnings = kept(parts, where, date_format="%d/%m/%y")
    assert (rows, "1969 to 2068" in warnings) == ([[1]], True)


@pytest.mark.parametrize(
    ("cells", "where", "error", "message"),
    [
        (["01/02/2024"], "v >= '2024-01-15'", DataError, "'s0'.*line 2.*`date_format`"),
        (["2024-01-31", "unknown"], "v >= '2024-01-15'", DataError, "line 3.*not a date"),
        ([45322], "v >= '2024-01-15'", InputError, "serial numbers"),
        (["2024-01-31"], "v >= '01/02/2024'", InputError, "write one as '2024-01-31'"),
        (["2024-01-31"], "v >= '2024-02-30'", InputError, "not a clear date"),
    ],
)
def test_dates_that_cannot_be_ordered_are_refused(kept, cells, where, error, message):
    with pytest.raises(error, match=message):
        kept([csv(v=cells)], where)


def test_a_saved_encoding_compares_dates_of_another_format(at_sites):
    formula = "~ I(a < b) + I(a >= '2024-01-01')"
    fitted = at_sites([csv(a=VISITS[3], b=VISITS[3][::-1])], lambda t: t.matrix(formula).encoding)[
        0
    ]
    saved = fitted.model_dump(mode="json")
    new = {"a": VISITS[0], "b": VISITS[2][::-1]}
    expected = [[1, 1, 0], [1, 0, 1], [1, 0, 1]]
    for types in (saved["types"], {"a": "text", "b": "text"}):  # the latter as older models have
        encoding = Encoding.model_validate(saved | {"types": types})
        assert encoding.apply(new).tolist() == expected
        assert at_sites([new], lambda t, e=encoding: t.encode(e).local.tolist()) == [expected]


@pytest.mark.parametrize("where", ["ward != 'D'", "ward in ['d', 'D']", "not 'D' == ward"])
def test_text_that_matches_no_row_gets_a_warning(kept, where):
    _, warnings = kept([csv(ward="aa"), csv(ward="ad")], where)
    assert warnings == "'D' matches no row of 'ward'; check its spelling and letter case"


def test_a_misspelt_site_gets_a_warning(kept):
    assert "'S1' matches no row of 'site'" in kept([csv(v="a")] * 2, "site != 'S1'")[1]
    assert kept([csv(v="a")] * 2, "site != 's1'") == ([[0], []], "")


def test_a_guarded_site_does_not_say_whether_a_rare_value_is_there(kept):
    def warnings(count):
        part = csv(name=["Ann"] * count + ["other"] * 20)
        return kept([part], "n > 0 or name == 'Ann'", policy=GUARDED)[1]

    assert "or too few" in warnings(0)
    assert warnings(0) == warnings(1) == warnings(9)
    assert not warnings(10)


def test_codes_that_are_merged_get_a_warning_and_still_match(kept):
    codes = {"types": {"icd": "text"}}
    rows, warnings = kept([csv(icd=["250", "250.0", "250.00"])], "icd == '250.0'", **codes)
    assert (rows, "read as one level" in warnings) == ([[0, 1]], True)
    assert kept([csv(icd=["250.0", "251.0"])], "icd == '250.0'", **codes) == ([[0]], "")


@pytest.mark.parametrize(
    ("levels", "is_amount"),
    [
        *((levels, True) for levels in (["10%", "15 %"], ["$5", "-$7.50"], ["5 €", "7 €"])),
        *((levels, True) for levels in (["70 kg", "81kg"], ["5.1 mmol/L", "7 mmol/L"])),
        *((levels, False) for levels in (["T1", "T2"], ["1a", "2b"], ["1st", "2nd"], ["01", "02"])),
    ],
)
def test_amounts_that_are_used_as_a_factor_get_a_warning(at_sites, levels, is_amount):
    def use(table):
        return table.matrix("n ~ C(v)").warnings, table.matrix("n ~ v").warnings

    meant, unmarked = at_sites([csv(v=levels)], use)[0]
    assert (meant, "look like amounts" in "".join(unmarked)) == ([], is_amount)
