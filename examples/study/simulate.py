"""Writes the four hospitals' files. Every patient is simulated, and so is the treatment's effect.

Younger patients and those of later stages get chemotherapy more often. It multiplies the hazard
by 0.7. This needs pandas and openpyxl.
"""

from pathlib import Path

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
CLOSED = pd.Timestamp("2024-12-31")
rng = np.random.default_rng(4)


def patients(count: int, baseline: float) -> pd.DataFrame:
    age = np.clip(rng.normal(67, 11, count), 24, 94).round()
    stage = rng.choice(["I", "II", "III", "IV"], count, p=[0.1, 0.42, 0.4, 0.08])
    is_advanced, is_male = np.isin(stage, ["III", "IV"]), rng.random(count) < 0.54
    albumin = rng.normal(40 - (age - 67) / 10, 4).round()
    is_treated = rng.logistic(size=count) < -0.4 + 0.9 * is_advanced - (age - 67) / 16
    score = 0.035 * (age - 67) + 0.15 * is_male + 0.7 * is_advanced - 0.05 * (albumin - 40)
    death = rng.exponential(365.25 / (baseline * np.exp(score) * 0.7**is_treated))
    surgery = pd.Timestamp("2016-01-01") + pd.to_timedelta(rng.integers(0, 2200, count), "D")
    end = np.minimum((CLOSED - surgery).days, rng.exponential(12_000, count))
    return pd.DataFrame(
        {
            "age": age.astype(int),
            "sex": np.where(is_male, "male", "female"),
            "stage": pd.Series(stage).mask(rng.random(count) < 0.03),
            "albumin": pd.Series(albumin).mask(rng.random(count) < 0.04),
            "treatment": np.where(is_treated, "chemotherapy", "surgery alone"),
            "surgery": surgery,
            "last_seen": surgery + pd.to_timedelta(np.ceil(np.minimum(death, end)), "D"),
            "died": (death <= end).astype(int),
        }
    )


for site in ("north", "south", "east", "west"):
    (HERE / site).mkdir(exist_ok=True)

patients(420, 0.085).to_csv(HERE / "north/patients.csv", index=False)

south = patients(310, 0.11)
south["sex"], south["albumin"] = south.sex.map({"female": "w", "male": "m"}), south.albumin / 10
south.rename(columns={"age": "Alter", "sex": "Geschlecht", "stage": "Stadium"}).to_csv(
    HERE / "south/export.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False
)

east = patients(260, 0.075)
east["died"] = east.died.map({0: "alive", 1: "dead"})
east.rename(columns={"died": "status"}).to_excel(HERE / "east/registry.xlsx", index=False)

west = patients(240, 0.1)
west["sex"] = west.sex.astype("category")
west["stage"] = west.stage.astype("category")
west.rename(columns={"last_seen": "exit_date"}).to_stata(
    HERE / "west/cohort.dta",
    write_index=False,
    convert_dates={"surgery": "td", "exit_date": "td"},
    time_stamp=CLOSED,
)
