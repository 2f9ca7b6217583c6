"""One simulated study, which six hospitals keep in six formats, each in its own way.

pandas, openpyxl, GNU PSPP and R write the files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from tests.support.cluster import Cluster
from tests.support.postgres import Postgres
from tests.support.workbooks import xlsx

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "readers/samples/study"
CLEAN = pd.read_csv(SAMPLES / "clean.csv", parse_dates=["born", "admitted"])
COLUMNS = ["born", "admitted", "weight", "height", "smoker", "died"]


def names(own):
    return dict(zip(own.split(), COLUMNS, strict=True))


PARTS = {
    "bern": {
        "path": "bern.csv",
        "rename": names("Geburt Eintritt Gewicht Größe Raucher Tod"),
        "recode": {"smoker": {"J": "yes", "N": "no", "?": None}},
    },
    "graz": {
        "path": "graz.xlsx",
        "read": {"sheet": "Patienten"},
        "rename": names("geboren Aufnahme kg Meter raucht verstorben"),
        "recode": {"smoker": {"ja": "yes", "nein": "no"}},
        "derive": {"height": "height * 100"},
    },
    "leeds": {
        "path": "leeds.dta",
        "rename": {"dob": "born", "adm": "admitted", "smokes": "smoker", "status": "died"},
        "recode": {
            "smoker": {"Current": "yes", "Never": "no"},
            "died": {"Dead": 1, "Alive": 0},
        },
        "derive": {"weight": "pounds * 0.45359237", "height": "inches * 2.54"},
    },
    "oslo": {
        "path": "oslo.sav",
        "rename": names("fodt innlagt vekt hoyde_mm royker dod"),
        "recode": {"smoker": {"Ja": "yes", "Nei": "no"}},
        "derive": {"height": "height / 10"},
    },
    "rome": {
        "path": "rome.sas7bdat",
        "rename": names("NASCITA RICOVERO PESO_G ALTEZZA FUMO MORTE"),
        "recode": {"smoker": {"1": "yes", "2": "no"}},
        "derive": {"weight": "weight / 1000"},
    },
    "lyon": {
        "source": "sejours",
        "read": {"date_format": {"admitted": "%Y%m%d"}},
        "rename": names("naissance entree poids taille fumeur deces"),
        "recode": {"smoker": {"true": "yes", "false": "no"}},
    },
}
DATASET = {
    "read": {"types": {"born": "date", "admitted": "date"}, "date_format": "%d.%m.%Y"},
    "derive": {"bmi": "weight / (height / 100)^2", "age": "years_between(born, admitted)"},
    "cohort": [{"name": "from 30", "where": "age >= 30"}],
    "parts": [{"site": site} | part for site, part in PARTS.items()],
}


def rows_of(site):
    return CLEAN.loc[CLEAN.site == site, COLUMNS]


def cells(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def write_files(folder):
    bern = rows_of("bern")
    bern["smoker"] = bern.smoker.map({"yes": "J", "no": "N"}).fillna("?")
    style = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252"}
    bern.to_csv(folder / "bern.csv", index=False, header=[*PARTS["bern"]["rename"]], **style)

    graz = rows_of("graz")
    graz["smoker"], graz["height"] = graz.smoker.map({"yes": "ja", "no": "nein"}), graz.height / 100
    sheet = [["Studie 2024"], [], [*PARTS["graz"]["rename"]], *cells(graz)]
    book = xlsx({"Codes": [["code", "text"], [1, "ja"]], "Patienten": sheet})
    (folder / "graz.xlsx").write_bytes(book)

    rows = rows_of("leeds")
    leeds = {"dob": rows.born, "adm": rows.admitted}
    leeds |= {"pounds": rows.weight / 0.45359237, "inches": rows.height / 2.54}
    leeds["smokes"] = rows.smoker.map({"yes": "Current", "no": "Never"}).astype("category")
    leeds["status"] = rows.died.map({1: "Dead", 0: "Alive"}).astype("category")
    dates = {"dob": "td", "adm": "tc"}
    pd.DataFrame(leeds).to_stata(folder / "leeds.dta", write_index=False, convert_dates=dates)

    for name in ("oslo.sav", "rome.sas7bdat"):
        shutil.copy(SAMPLES / name, folder)


def write_database(url):
    lyon = rows_of("lyon")
    lyon["admitted"] = lyon.admitted.dt.strftime("%Y%m%d").astype(int)
    lyon["smoker"] = lyon.smoker.map({"yes": True, "no": False})
    with psycopg.connect(url) as connection:
        connection.execute(
            "CREATE TABLE sejours (naissance date, entree int, poids numeric(5, 1),"
            " taille smallint, fumeur boolean, deces int)"
        )
        insert = "INSERT INTO sejours VALUES (%s, %s, %s, %s, %s, %s)"
        connection.cursor().executemany(insert, cells(lyon))


def pooled_table():
    table, born, admitted = CLEAN.copy(), CLEAN.born.dt, CLEAN.admitted.dt
    is_before_birthday = admitted.month * 100 + admitted.day < born.month * 100 + born.day
    table["age"] = admitted.year - born.year - is_before_birthday
    table["bmi"] = table.weight / (table.height / 100) ** 2
    return table


def test_six_formats_give_the_fit_of_the_pooled_clean_table(redis_url, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_files(folder)
    with Postgres() as postgres, Cluster(folder, redis_url, lease=30) as cluster:
        write_database(postgres.url)
        query = {"url": postgres.url, "query": "SELECT * FROM sejours ORDER BY random()"}
        (sources := tmp_path / "sources.yaml").write_text(json.dumps({"sejours": query}))
        for site in PARTS:
            cluster.add_worker(site, wait=False, slots=1, policy="guarded", sources=sources)
        cluster.wait_for_workers()
        cluster.client.put_dataset("study", DATASET)
        inspected = cluster.client.dataset("study", wait=60)
        params = {"formula": "died ~ age + bmi + smoker", "family": "binomial"}
        job = {"algorithm": "glm", "dataset": "study", "params": params}
        result = cluster.client.submit(job).result()

    mismatches = {(each["kind"], each["column"]) for each in inspected.comparison["mismatches"]}
    assert mismatches == {("lacking", "pounds"), ("lacking", "inches")}
    table = pooled_table()
    fit = smf.glm(params["formula"], table[table.age >= 30], family=sm.families.Binomial())
    expected = fit.fit(tol=1e-14)
    order = ["Intercept", "age", "bmi", "smoker[T.yes]"]
    found = [(term["estimate"], term["std_error"]) for term in result["terms"]]
    np.testing.assert_allclose(found, np.c_[expected.params[order], expected.bse[order]], rtol=1e-7)
    counts = {"kept": table.age >= 30, "excluded": table.age < 30, "unknown": table.age.isna()}
    assert result["flow"] == [{"name": "from 30"} | {n: rows.sum() for n, rows in counts.items()}]
