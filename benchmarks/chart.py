"""Draws how many times faster Plait is than each of its peers."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure

_COLOURS = {
    "Gloo": "#4477aa",
    "Open MPI": "#66ccee",
    "Dask": "#228833",
    "Flower": "#ccbb44",
    "scikit-learn": "#ee6677",
    "gensim": "#aa3377",
}


def _speedup(figure: Figure) -> float | None:
    if figure.judged is None or not (figure.unit in ("ms", "s") or figure.unit.endswith("/s")):
        return None
    return figure.judged if figure.unit.endswith("/s") else 1 / figure.judged


def draw(figures: Iterable[Figure], path: Path) -> bool:
    """Whether there was anything to draw."""
    bars = {
        f"{figure.name} / {figure.peer}": (speedup, colour)
        for figure in figures
        for peer, colour in _COLOURS.items()
        if peer in (figure.peer or "") and (speedup := _speedup(figure))
    }
    if not bars:
        return False
    canvas = Canvas(figsize=(11, 1 + 0.24 * len(bars)), layout="constrained")
    axes = canvas.subplots()
    speedups, colours = zip(*bars.values(), strict=True)
    drawn = axes.barh(list(bars), [speedup - 1 for speedup in speedups], left=1, color=colours)
    axes.bar_label(drawn, [f"{speedup:.3g}" for speedup in speedups], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Plait's speed over the peer's; right of the line it is faster")
    axes.set(xlim=(min(*speedups, 1) / 2, max(*speedups, 1) * 2), ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=100)
    return True
