"""A matrix's clusters and subgroups, and what a policy makes of them."""

import numpy as np
import pytest

import plait
import plait.fields
from plait.algorithms.common.sandwich import sandwich_root
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from tests.support.patients import cut, dealt, runner, trial

TABLE = trial(240).assign(id=np.arange(240) // 4, clinic=np.arange(240) // 40)
PARTS = cut(TABLE, 80, 160)


class Grouping(plait.fields.Params):
    formula: str = "died ~ age"
    cluster: str | None = None
    by: str | None = None


@plait.algorithm("grouping", params=Grouping, secure=True)
def grouping(task, params):
    design = task.data.matrix(params.formula, cluster=params.cluster, by=params.by)
    blocks = np.array_split(design.local, 3)
    root = sandwich_root(task, np.eye(design.shape[1]), blocks, design.clusters)
    return {
        "n": design.shape[0],
        "meat": root @ root.T,
        "clusters": design.clusters and design.clusters.count,
        "sizes": {group.name: group.size for group in design.subgroups},
        "ages": [task.data.sum(design.local[group.rows, 1].sum()) for group in design.subgroups],
        "warnings": design.warnings,
    }


@pytest.fixture
def run(redis_url):
    def run(parts=PARTS, policy=GUARDED, sites=None, **params):
        policy = policy.model_copy(update={"algorithms": "all"})
        return runner(redis_url)(grouping, params, parts, policy, sites=sites)

    return run


def meat(table, by):
    sums = table.assign(one=1.0).groupby(by)[["one", "age"]].sum().to_numpy()
    return sums.T @ sums


@pytest.mark.parametrize("policy", [GUARDED, Policy(counts="pooled", unit="id"), Policy(), OPEN])
def test_clusters_are_summed_at_their_sites(run, policy):
    result = run(policy=policy, cluster="id")
    np.testing.assert_allclose(result["meat"], meat(TABLE, "id"), rtol=1e-10)
    assert (result["clusters"], result["warnings"]) == (60, [])


def test_a_row_without_an_id_is_dropped_and_an_empty_part_is_fine(run):
    table = TABLE.assign(id=[f"p{n}" if n % 7 else None for n in TABLE.id])
    result = run(cut(table, 80, 80, 160), cluster="id")
    assert result["n"] == table.id.count()
    np.testing.assert_allclose(result["meat"], meat(table, "id"), rtol=1e-10)


@pytest.mark.parametrize("policy", [GUARDED, OPEN])
def test_equal_ids_at_two_sites_are_two_clusters_with_a_warning(run, policy):
    result = run([part.assign(id=part.id % 20) for part in PARTS], policy, cluster="id")
    np.testing.assert_allclose(result["meat"], meat(TABLE, "id"), rtol=1e-10)
    assert "occur at several sites" in result["warnings"][0]


def test_the_parts_of_one_site_add_up_their_clusters(run):
    parts, sites = [*dealt(TABLE[:160], 3), TABLE[160:]], ["a", "a", "a", "b"]
    result = run(parts, OPEN, sites, cluster="id")
    np.testing.assert_allclose(result["meat"], meat(TABLE, "id"), rtol=1e-10)
    assert (result["clusters"], result["warnings"]) == (60, [])
    with pytest.raises(PolicyError, match="make them one part"):
        run(parts, GUARDED, sites, cluster="id")
    by_site = run(parts, GUARDED, sites, cluster="site")
    np.testing.assert_allclose(by_site["meat"], meat(TABLE, TABLE.index // 160), rtol=1e-10)


def test_a_few_clusters_must_each_be_large(run):
    assert run(cluster="clinic")["clusters"] == 6
    table = TABLE.assign(clinic=np.where(TABLE.index == 0, 99, TABLE.clinic))
    with pytest.raises(PolicyError, match="'clinic' has few clusters"):
        run(cut(table, 80, 160), cluster="clinic")


@pytest.mark.parametrize(
    ("by", "labels"),
    [("arm", TABLE.arm), ("age > 60", TABLE.age > 60), ("site", TABLE.index // 80)],
)
def test_subgroups_split_the_rows(run, by, labels):
    result, ages = run(by=by), TABLE.age.groupby(labels)
    assert list(result["sizes"].values()) == list(ages.size())
    np.testing.assert_allclose(result["ages"], ages.sum())


@pytest.mark.parametrize(
    ("formula", "by", "refusal"),
    [
        ("died ~ age", "stage", "subgroup stage = IV: .*`min_rows`"),
        ("died ~ age + rare", "arm", "subgroup arm = control: .*a level of 'rare'"),
        ("died ~ age + I(0 + (rare == 'yes'))", "arm", "subgroup arm = control: .*singles out"),
        ("died ~ age", "ward", "a level of 'ward'"),
    ],
)
def test_each_subgroup_is_judged_as_a_job_on_its_rows_would_be(run, formula, by, refusal):
    table = TABLE.assign(rare="no")
    table.loc[table.index[table.arm == "control"][:1], "rare"] = "yes"
    table.loc[table.index[table.arm == "drug"][:9], "rare"] = "yes"
    run(dealt(table, 3), formula=formula)
    with pytest.raises(PolicyError, match=refusal):
        run(dealt(table, 3), formula=formula, by=by)


def test_a_measurement_makes_too_many_subgroups(run):
    with pytest.raises(InputError, match="more than 200 subgroups"):
        run(policy=OPEN, by="dose")
