"""Simulated patients of four centres, and what R's package survival makes of them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

STUDY = Path(__file__).parents[2] / "examples/study"
_FOLDER = Path(__file__).parents[1] / "algorithms/survival"
PATIENTS = pd.read_csv(_FOLDER / "patients.csv")
R = json.loads((_FOLDER / "reference.json").read_text())
SITES = ["a", "b", "c", "d"]


def by_centre(table=PATIENTS):
    return [table[table.centre == site] for site in SITES]


def column(records, field):
    return [record[field] for record in records]


def pooled_study():
    """The cohort of examples/study, read and harmonised by pandas."""
    dates = ["surgery", "last_seen"]
    north = pd.read_csv(STUDY / "north/patients.csv", parse_dates=dates)
    south = pd.read_csv(
        STUDY / "south/export.csv", sep=";", decimal=",", parse_dates=dates, dayfirst=True
    )
    east, west = (
        pd.read_excel(STUDY / "east/registry.xlsx", engine="openpyxl"),
        pd.read_stata(STUDY / "west/cohort.dta"),
    )
    parts = [part.set_axis(north.columns, axis=1) for part in (north, south, east, west)]
    parts[1]["albumin"] *= 10
    table = pd.concat(part.assign(site=site) for site, part in enumerate(parts))
    table["years"] = (table.last_seen - table.surgery).dt.days / 365.25
    table["died"], table["male"] = table.died.isin([1, "dead"]), table.sex.isin(["m", "male"])
    return table[table.stage.isin(["II", "III"]) & (table.age <= 85)]


def assert_is_the_studys_fit(result):
    rows = pooled_study().dropna()
    x = [rows.treatment == "chemotherapy", rows.age, rows.male, rows.stage == "III", rows.albumin]
    x, died = pd.concat(x, axis=1).to_numpy(float), rows.died.to_numpy()
    fit = PHReg(rows.years.to_numpy(), x, died, strata=rows.site.to_numpy(), ties="efron").fit()
    assert column(result["terms"], "estimate") == pytest.approx(fit.params, rel=1e-6)
    assert column(result["terms"], "std_error") == pytest.approx(fit.bse, rel=1e-6)
