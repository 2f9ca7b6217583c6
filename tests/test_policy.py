import pytest

from plait.errors import InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy, load_policy

LISTS = Policy(algorithms=("glm",), files=("exports/*.csv", "public"), columns=("Age",))


@pytest.mark.parametrize(
    ("rule", "check"),
    [
        ("algorithms", lambda: GUARDED.check_algorithm("bern", "ridge", builtin=False)),
        ("algorithms", lambda: LISTS.check_algorithm("bern", "pca", builtin=True)),
        ("files", lambda: LISTS.check_files("bern", ["exports/a.csv", "payroll.csv"])),
        ("files", lambda: LISTS.check_files("bern", ["exports/private/a.csv"])),
        ("columns", lambda: LISTS.check_columns("bern", ["age", "name"])),
        ("min_rows", lambda: GUARDED.check_rows("bern", 9)),
        ("min_level_count", lambda: GUARDED.check_levels("bern", "sex", [40, 2])),
        ("max_parameters_per_row", lambda: GUARDED.check_parameters("bern", 11, 30)),
        ("row_level", lambda: GUARDED.check_row_level("bern", "minima")),
    ],
)
def test_a_refusal_names_the_site_and_the_rule(rule, check):
    with pytest.raises(PolicyError, match=f"site 'bern'.*`{rule}`"):
        check()


def test_limits_are_inclusive_and_nothing_at_all_passes():
    assert [GUARDED.allows_rows(n) for n in (0, 1, 9, 10)] == [True, False, False, True]
    assert [GUARDED.allows_count(n) for n in (0, 1, 2, 3)] == [True, False, False, True]
    assert GUARDED.check_parameters("bern", 10, 30) is None
    assert GUARDED.check_parameters("bern", 10, 0) is None
    assert LISTS.check_files("bern", ["exports/a.csv", "public/2024/b.parquet"]) is None


def test_a_policy_file_changes_the_rules_of_its_base(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("min_rows: 50\nalgorithms: [glm]\n")
    assert load_policy(path) == Policy(min_rows=50, algorithms=("glm",))
    path.write_text("base: open\nrow_level: false\n")
    assert load_policy(str(path)) == OPEN.model_copy(update={"row_level": False})
    assert (load_policy("open"), load_policy("guarded")) == (OPEN, GUARDED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_row: 5", "unknown rule 'min_row'"),
        ("min_rows: -1", "min_rows"),
        ("files:\n", "`files` has no value"),
        ("base: lax", "`base`"),
        ("", "mapping of rules"),
        ("a: [", "not valid YAML"),
        (None, "readable file"),
    ],
)
def test_a_faulty_policy_file_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "p.yaml")
