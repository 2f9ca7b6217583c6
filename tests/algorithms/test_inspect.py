import pytest

from plait import testing
from plait.algorithms.inspect import inspect
from plait.policy import GUARDED, OPEN
from plait.spec.maps import FederationMap


@pytest.mark.parametrize(
    ("axis", "second", "policy", "expected"),
    [
        ("rows", "T;ID\n" + "b;1,5\n" * 11, GUARDED, (0, [10, 11], 2)),
        ("columns", "id;x;y\n" + "1;2;3\n" * 10, OPEN, (1, [2, 2], 10)),
    ],
)
def test_it_shows_the_schema_the_map_and_what_was_detected(
    redis_url, tmp_path, axis, second, policy, expected
):
    (tmp_path / "a.csv").write_text("id,t\n" + "1,a\n" * 10)
    (tmp_path / "b.csv").write_text(second)
    options = {"sites": ["a", "b"], "axis": axis, "policy": policy, "redis_url": redis_url}
    result = testing.run(inspect, {}, sorted(tmp_path.iterdir()), **options)
    assert result["schema"][:2] == [{"name": "id", "type": "number"}, {"name": "t", "type": "text"}]
    assert FederationMap.model_validate(result["map"]) == FederationMap.split(*expected, ["a", "b"])
    assert [part["files"][0]["separator"] for part in result["parts"]] == [",", ";"]
