"""Every message of every built-in algorithm is recorded under `guarded`, and searched."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

import plait
from plait import testing
from plait.collective import Group
from plait.errors import PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.task import load_algorithms
from plait.transport.writer import StreamWriter

ALGORITHMS = load_algorithms()
NUMBERS = ["x", "z"]
LOGISTIC = {"formula": "y ~ x + z + ward", "family": "binomial", "where": "hiv != 'detected'"}
RUNS = {
    "inspect": [{}],
    "describe": [{"columns": ["x", "y", "ward", "hiv"], "by": by} for by in (None, "site", "hiv")]
    + [{"columns": ["x", "z", "hiv"], "by": "ward", "compare": True, "medians": ["x"]}],
    "glm": [
        LOGISTIC,
        {"formula": "x ~ z + I(2 * z) + gappy", "offset": "y"},
        {
            "formula": "y ~ ns(gappy, df=2)",
            "family": "negative_binomial",
            "cluster": "x",
            "by": "ward",
        },
    ],
    "cox": [
        {"formula": "Surv(abs(x), y) ~ z + ward + gappy + strata(site)", "tests": "lr"},
        {
            "formula": "Surv(abs(x), y) ~ z + strata(site)",
            "where": "hiv != 'detected'",
            "by": "ward",
        },
    ],
    "kaplan_meier": [{"time": "abs(x) * 1e4", "event": "y", "by": "site", "times": [5000]}],
    "mixed": [
        {"formula": "x ~ z + gappy + (1 | site)"},
        LOGISTIC | {"formula": "y ~ z + (1 | ward)"},
    ],
    "linalg": [
        {"op": "cov", "columns": NUMBERS},
        {"op": "mmchain", "columns": NUMBERS, "operand": [1, 0]},
    ],
    "kmeans": [{"k": 2, "columns": [*NUMBERS, "gappy"], "missing": "impute", "max_iter": 3}],
    "pca": [{"columns": [*NUMBERS, "gappy"], "scale": True}],
    "linear": [
        {"label": "y", "features": [*NUMBERS, "gappy"], "penalty": 0.1},
        {"label": "y", "features": NUMBERS, "folds": 2, "search": {"max_iter": [1, 2]}},
        {"label": "y", "features": NUMBERS, "solver": "sgd", "batch_size": 600, "max_iter": 2},
    ],
    "trees": [{"label": "y", "rounds": 2, "depth": 2, "validation": 0.3}],
    "evaluate": [{"model": "j1", "where": "hiv != 'detected'", "calibration": 2}],
    "mlp": [{"label": "y", "features": NUMBERS}],
    "graph_embedding": [{"dim": 2}],
    # tests/torch/test_finetune.py makes the same check where a site allows it.
    "finetune": [{"model": "m", "task": "causal_lm"}],
}
REFUSED = ("finetune", "mlp", "graph_embedding")

# With these limits a small count is a number that nothing else in a message happens to equal.
WARY = {"min_rows": 100, "min_level_count": 50}
RARE, MISSING, FIRST_RARE_ROW = 37, 43, 771
SECRETS = {RARE, MISSING, *range(FIRST_RARE_ROW, FIRST_RARE_ROW + 3)}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three simulated sites. Only the first has rare and missing values."""
    folder, rng = tmp_path_factory.mktemp("gate"), np.random.default_rng(0)
    for site in range(3):
        table = pd.DataFrame(rng.normal(size=(900, 3)), columns=[*NUMBERS, "gappy"])
        table["y"] = (rng.logistic(size=900) < table.z).astype(int)
        table["ward"], table["hiv"] = rng.choice(["a", "b"], 900), "not detected"
        if not site:
            table.loc[FIRST_RARE_ROW : FIRST_RARE_ROW + RARE - 1, "hiv"] = "detected"
            table.loc[: MISSING - 1, "gappy"] = np.nan
        table.to_csv(folder / f"{site}.csv", index=False)
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def run(parts, redis_url):
    model = testing.run(ALGORITHMS["glm"], LOGISTIC, parts, redis_url=redis_url)
    inputs = {f"j1/{name}": content for name, content in model.artifacts.items()}

    def run(algorithm, params, policy):
        options = {"policy": policy, "inputs": inputs, "redis_url": redis_url}
        return testing.run(algorithm, params, parts, **options)

    return run


@pytest.fixture
def senders(monkeypatch):
    """For each frame that is written to Redis, the module that asked the group to send it."""
    found, append = [], StreamWriter.append

    def record(*args, **kwargs):
        frame = sys._getframe(1)
        while re.match(r"plait\.(transport|collective|secure)|numpy", frame.f_globals["__name__"]):
            frame = frame.f_back
        callers = [frame.f_globals["__name__"]]
        while (frame := frame.f_back) and callers[-1].startswith("plait.federation.pooling"):
            callers.append(frame.f_globals["__name__"])
        found.append(GATE if GATE in callers else callers[0])
        return append(*args, **kwargs)

    monkeypatch.setattr(StreamWriter, "append", record)
    return found


SECURE_SUM = Group.secure_sum
GATE = "plait.federation.pooling.gate"


def past_the_gate(senders):
    """Joining, timing checkpoints and ending are the runtime's, and carry nothing of the data."""
    return {
        name for name in senders if name != GATE and not re.match(r"plait\.(task|testing)", name)
    }


def test_every_built_in_algorithm_has_its_runs():
    assert {name for name, known in ALGORITHMS.items() if known.builtin} == set(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_every_message_passes_the_gate(run, senders, name):
    for params in RUNS[name]:
        if name in REFUSED:
            with pytest.raises(PolicyError, match="by name" if name == "finetune" else "row_level"):
                run(ALGORITHMS[name], params, GUARDED)
        else:
            run(ALGORITHMS[name], params, GUARDED)
    assert past_the_gate(senders) == set()
    assert (GATE in senders) == (name not in REFUSED)


def test_a_message_that_goes_round_the_gate_is_found(run, senders):
    @plait.algorithm("careless")
    def careless(task, params):
        task.group.all_reduce([1.0])

    run(careless, {}, OPEN)
    assert past_the_gate(senders) == {__name__}


@pytest.fixture
def said(monkeypatch):
    """Every value that the first site hands to its group, before any masking or sealing."""
    values = []

    def recorded(method):
        def call(group, *args, **kwargs):
            if group.rank == 0:
                values.append([np.copy(a) if isinstance(a, np.ndarray) else a for a in args])
            return method(group, *args, **kwargs)

        return call

    for name in ("all_reduce", "secure_sum", "secure_any", "meet", "deal"):
        monkeypatch.setattr(Group, name, recorded(getattr(Group, name)))
    return values


def numbers_in(value):
    """All the numbers within a value, those in its texts included."""
    match value:
        case str():
            return {int(digits) for digits in re.findall(r"(?<![\w./-])\d+(?![\w/])", value)}
        case np.ndarray() | np.generic():
            return numbers_in(value.tolist())
        case dict():
            return numbers_in([*value, *value.values()])
        case list() | tuple():
            return set().union(*map(numbers_in, value))
    return {value} if isinstance(value, int | float) else set()


# A part's histograms have small counts, so `trees` sends them only masked, and is refused here.
@pytest.mark.parametrize("name", sorted(RUNS.keys() - {*REFUSED, "trees"}))
def test_no_small_count_and_no_line_number_leaves(run, said, name):
    for params in RUNS[name]:
        result = run(ALGORITHMS[name], params, Policy(**WARY))
        assert numbers_in([said, json.loads(result.document)]) & SECRETS == set()
    assert 900 in numbers_in(said)


def test_trees_sends_its_counts_only_in_secure_sums(run, said, monkeypatch):
    [params] = RUNS["trees"]
    with pytest.raises(PolicyError, match="counts: pooled"):
        run(ALGORITHMS["trees"], params, Policy(**WARY))
    assert numbers_in(said) & SECRETS == set()

    monkeypatch.setattr(Group, "secure_sum", SECURE_SUM)
    result = run(ALGORITHMS["trees"], params, Policy(**WARY, counts="pooled"))
    assert result.sums == "secure"
    assert numbers_in([said, json.loads(result.document)]) & SECRETS == set()
    assert b'"detected"' not in result.artifacts["model.json"]


def test_the_same_search_finds_the_counts_that_an_open_site_lets_out(run, said):
    results = [run(ALGORITHMS["glm"], params, OPEN) for params in RUNS["glm"]]
    assert numbers_in(said) & SECRETS == numbers_in(results) & SECRETS == {RARE, MISSING}
    assert numbers_in("site 'a', t.csv, line 773, column 'hiv'") & SECRETS
