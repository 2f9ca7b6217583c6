import pytest
from pydantic import BaseModel

import plait
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED
from plait.task import load_algorithms


class Params(BaseModel):
    penalty: float = 1.0


@plait.algorithm("echo", params=Params, discloses=lambda p: "a row" if p.penalty > 5 else None)
def echo(task, params):
    """Give the params back.

    That is all.
    """
    return params.model_dump()


def test_an_algorithm_describes_itself():
    assert (echo.summary, echo.builtin) == ("Give the params back.", False)
    assert echo.schema["additionalProperties"] is False
    assert plait.testing.run(echo, Params(penalty=2), tasks=1) == {"penalty": 2.0}


@pytest.mark.parametrize(
    ("params", "cause"),
    [({"penalti": 2}, "did you mean 'penalty'"), ({"penalty": "high"}, "echo: penalty: .*number")],
)
def test_bad_params_are_refused_even_where_the_model_would_ignore_them(params, cause):
    with pytest.raises(InputError, match=cause):
        plait.testing.run(echo, params, tasks=1)


def test_what_an_algorithm_declares_is_put_to_the_sites_policy():
    parts = [{"x": range(20)}]
    assert plait.testing.run(echo, {"penalty": 5}, parts, policy=GUARDED) == {"penalty": 5.0}
    with pytest.raises(PolicyError, match="a row would disclose"):
        plait.testing.run(echo, {"penalty": 6}, parts, policy=GUARDED)


def test_a_broken_or_usurping_package_costs_only_its_own_algorithms(tmp_path, monkeypatch, caplog):
    (tmp_path / "their_package.py").write_text(
        "import plait\n"
        "good = plait.algorithm('good')(lambda task, params: {})\n"
        "glm = plait.algorithm('glm')(lambda task, params: {})\n"
    )
    info = tmp_path / "their_package-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: their_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[plait.algorithms]\ngood = their_package:good\n"
        "a_glm = their_package:glm\nlost = their_package:lost\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    found = load_algorithms()
    assert (found["glm"].builtin, found["good"].builtin, "lost" in found) == (True, False, False)
    assert "cannot load algorithm a_glm" in caplog.text
    assert "cannot load algorithm lost" in caplog.text


def test_one_algorithm_can_be_loaded_alone_and_an_unknown_name_loads_all():
    assert list(load_algorithms(only="glm")) == ["glm"]
    assert load_algorithms(only="gml").keys() == load_algorithms().keys()
