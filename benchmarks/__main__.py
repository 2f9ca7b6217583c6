"""Runs the benchmarks one after another, prints one table and draws a chart of it.

A benchmark is a module here with a function `figures()` that yields `Figure`s. A figure may
carry a target. The exit status is 1 if any target is missed.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import chart
from benchmarks.figures import Figure

_VERDICTS = {True: "met", False: "MISSED", None: ""}
_FIRST = ["one_host", "reducer", "all_reduce", "glm", "kmeans", "graph_embedding", "slow_links"]


def _available() -> list[str]:
    modules = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    found = [module.stem for module in modules if "\ndef figures(" in module.read_text()]
    return _FIRST + [name for name in found if name not in _FIRST]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _row(figure: Figure) -> str:
    peer = ratio = ""
    if figure.peer is not None:
        theirs = "missing" if figure.theirs is None else f"{_number(figure.theirs)} {figure.unit}"
        peer = f"{figure.peer}: {theirs}"
        ratio = "" if figure.judged is None else _number(figure.judged)
    bounds = (("≤", figure.at_most), ("≥", figure.at_least))
    target = " ".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None)
    ours = f"{_number(figure.ours)} {figure.unit}"
    return f"| {figure.name} | {ours} | {peer} | {ratio} | {target} {_VERDICTS[figure.is_met]} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(_available())}")
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.png"))
    arguments = parser.parse_args()
    names = arguments.names or _available()
    if unknown := set(names) - set(_available()):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    print("| benchmark | Plait | peer | ratio | target |\n| --- | --- | --- | --- | --- |")
    figures = []
    for name in names:
        for figure in import_module(f"benchmarks.{name}").figures():
            print(_row(figure), flush=True)
            figures.append(figure)
    if chart.draw(figures, arguments.chart):
        print(f"The chart is in {arguments.chart}", file=sys.stderr)
    return 1 if any(figure.is_met is False for figure in figures) else 0


if __name__ == "__main__":
    sys.exit(main())
