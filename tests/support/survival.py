"""Simulated patients of four centres, and what R's package survival makes of them."""

import json
from pathlib import Path

import pandas as pd

_FOLDER = Path(__file__).parents[1] / "algorithms/survival"
PATIENTS = pd.read_csv(_FOLDER / "patients.csv")
R = json.loads((_FOLDER / "reference.json").read_text())
SITES = ["a", "b", "c", "d"]


def by_centre(table=PATIENTS):
    return [table[table.centre == site] for site in SITES]


def column(records, field):
    return [record[field] for record in records]
