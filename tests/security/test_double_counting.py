"""Counts are not pooled if one row may be in two parts of a site."""

import pytest

from plait.federation.pooling.protection import about, choose_protection
from plait.policy import GUARDED
from plait.readers import source_of_part
from plait.spec.part import Part

VISITS, BOOK, STORE = {"source": "visits"}, {"path": "book.xlsx"}, {"path": "study.sqlite"}


@pytest.mark.parametrize(
    ("parts", "is_pooled"),
    [
        ([VISITS], True),
        ([VISITS | {"share": share, "shares": 2} for share in (0, 1)], True),
        ([BOOK, STORE], True),
        ([VISITS, VISITS], False),
        ([VISITS, VISITS | {"share": 1, "shares": 2}], False),
        ([VISITS, {"source": "adults"}], False),
        ([VISITS, BOOK], False),
        ([BOOK, BOOK | {"read": {"sheet": "Patients"}}], False),
        ([BOOK | {"read": {"sheet": name}} for name in ("Patients", "patients")], False),
        ([STORE | {"read": {"table": name}} for name in ("visits", "visits")], False),
        ([STORE | {"read": {"table": name}} for name in ("visits", "a_view")], False),
    ],
)
def test_a_source_sheet_or_table_is_counted_once(tmp_path, parts, is_pooled):
    for file in (BOOK, STORE):
        (tmp_path / file["path"]).touch()
    placed = [("a", part) for part in parts] + [("b", VISITS), ("c", VISITS)]
    members = [
        (site, about(GUARDED, source_of_part(Part(site=site, **part), tmp_path)))
        for site, part in placed
    ]
    assert choose_protection("auto", members, 0, GUARDED, None, True).is_pooled == is_pooled
