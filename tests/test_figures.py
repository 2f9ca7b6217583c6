"""Figures are read back as XML, and their marks are measured against the axes' own labels."""

import math
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest

from plait.algorithms.describe import describe
from plait.figures import (
    Estimate,
    calibration_plot,
    flow_diagram,
    forest_plot,
    line_plot,
    survival_plot,
)
from plait.testing import run

MARKUP = '</text><script>alert("&")'


def find(figure, tag, **attributes):
    found = fromstring(figure).iterfind(f"{{*}}{tag}")
    return [e for e in found if all(e.get(k.replace("_", "-")) == v for k, v in attributes.items())]


def texts(figure):
    return [element.text for element in find(figure, "text")]


def points(element):
    return np.array([pair.split(",") for pair in element.get("points").split()], float)


def x_of(figure, label):
    ticks = find(figure, "text", text_anchor="middle")
    return next(float(tick.get("x")) for tick in ticks if tick.text == label)


def each_figure(text, value):
    point = {"time": 1, "survival": value, "conf_low": value, "conf_high": value}
    return [
        forest_plot([text, Estimate(text, value, value, value, text)], title=text, x_label=text),
        forest_plot([Estimate(text, value, value, value, is_summary=True)], ratios=True),
        line_plot({text: ([1, 2], [value, value])}, title=text, y_label=text, mark=1),
        survival_plot({text: [point], "b": []}, {text: {0: 5, 1: None}}, notes=[text]),
        calibration_plot([{"predicted": value, "observed": value}], notes=[text]),
        flow_diagram([{"name": text, "kept": 3, "excluded": None, "unknown": 0}]),
    ]


def test_text_stays_text():
    for figure in each_figure(f"{MARKUP}\x00\ud800", 0.5):
        assert not fromstring(figure).findall(".//{*}script")
        assert any(text.startswith(MARKUP[:20]) for text in texts(figure))


@pytest.mark.parametrize("value", [None, math.nan, math.inf, 0, -3, 1e-320, 1.7e308, np.float32(1)])
def test_any_value_gives_a_figure_with_finite_coordinates(value):
    for figure in each_figure("a", value):
        places = " ".join(v for element in fromstring(figure) for v in element.attrib.values())
        assert "nan" not in places
        assert "inf" not in places


def test_a_forest_plot_puts_ratios_on_a_log_scale():
    figure = forest_plot([Estimate("old", 2, 0.5, 5), Estimate("young", None)], ratios=True)
    [whisker] = find(figure, "polyline", stroke_width="1.5")
    assert points(whisker)[:, 0] == pytest.approx([x_of(figure, "0.5"), x_of(figure, "5")], abs=0.2)
    one, two = x_of(figure, "1"), x_of(figure, "2")
    assert two - one == pytest.approx(one - x_of(figure, "0.5"), abs=0.02)
    assert float(find(figure, "rect")[-1].get("x")) + 4 == pytest.approx(two)
    assert {"2.00 (0.50 to 5.00)", "not estimated"} <= {*texts(figure)}


def test_a_survival_curve_holds_its_level_until_the_next_time_above_its_risk_table():
    curve = [{"time": 10, "survival": 0.75}, {"time": 20, "survival": 0.5}]
    figure = survival_plot({"all": curve}, {"all": {0: 1200, 10: 900, 20: None}})
    x, y = points(find(figure, "polyline", stroke_width="1.8")[0]).T
    assert x == pytest.approx([x_of(figure, t) for t in ("0", "10", "10", "20", "20")], abs=0.2)
    assert (y - y[0]) / (y[-1] - y[0]) == pytest.approx([0, 0, 0.5, 0.5, 1])
    assert [x_of(figure, n) for n in ("1,200", "900", "-")] == pytest.approx(x[[0, 1, 3]], abs=0.2)


def test_a_long_curve_makes_a_small_file():
    curve = [{"time": t, "survival": math.exp(-t / 2e4)} for t in range(50_000)]
    assert len(survival_plot({"all": curve}, {})) < 60_000


def test_a_job_with_a_cohort_draws_its_flow():
    parts = [{"age": [*range(10, 40), None]}, {"age": list(range(15, 60))}]
    result = run(describe, {}, parts, cohort=[{"name": "adults", "where": "age >= 18"}])
    expected = ["All rows", "n = 76", "adults", "n = 64", "Excluded: 11", "Unknown: 1"]
    assert texts(result.artifacts["flow.svg"]) == expected
    assert "flow.svg" not in run(describe, {}, parts).artifacts


def test_a_flow_does_not_add_up_what_is_withheld():
    figure = flow_diagram([{"name": "adults", "kept": 64, "excluded": None, "unknown": 0}])
    assert texts(figure) == ["All rows", "n withheld", "adults", "n = 64", "Excluded: withheld"]
