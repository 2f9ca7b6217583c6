"""The forest plot of a model that was fitted in each subgroup."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait import Task
from plait.figures import Estimate, forest_plot

_LINEAR = ("estimate", "conf_low", "conf_high")


def draw_subgroups(task: Task, result: Mapping[str, Any], ratio_name: str = "Ratio") -> None:
    """Write `forest.svg`, from a result with the fields of `compare_subgroups`."""
    ratios = "ratio" in result["terms"][0]
    measure = f"{ratio_name if ratios else 'Estimate'} ({100 * result['conf_level']:g}% interval)"
    rows = list(_rows(result, ratios))
    with task.artifact("forest.svg") as sink:
        sink.write(forest_plot(rows, title=f"By {result['by']}", x_label=measure, ratios=ratios))


def _rows(result: Mapping[str, Any], ratios: bool) -> Iterator[Estimate | str]:
    def row(label: str, term: Mapping[str, Any], note: str, is_summary: bool) -> Estimate:
        fields = ("ratio", "ratio_low", "ratio_high") if ratios else _LINEAR
        value, low, high = map(term.get, fields)
        return Estimate(label, value, low, high, note, is_summary)

    for at, (term, test) in enumerate(zip(result["terms"], result["heterogeneity"], strict=True)):
        name = term["term"]
        if name == "intercept" and not at and len(result["terms"]) > 1:
            continue
        yield name
        for label, fit in result["groups"].items():
            own = {} if name in fit["not_comparable"] else fit["terms"][at]
            yield row(label, own, f"n = {fit['n']:,}", is_summary=False)
        yield row("All rows", term, _heterogeneity(test), is_summary=True)
        if "random_effects" in result and test["df"]:
            note = f"τ² = {test['tau_squared']:.2g}"
            yield row("Random effects", result["random_effects"][at], note, is_summary=True)


def _heterogeneity(test: Mapping[str, Any]) -> str:
    if test["p_value"] is None:
        return ""
    p = "< 0.001" if test["p_value"] < 0.001 else f"= {test['p_value']:.2g}"
    return f"heterogeneity: p {p}, I² = {test['i_squared']:.0%}"
