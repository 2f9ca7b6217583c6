"""Figures for a job's results. Each function gives an SVG document, to be kept as an artifact.

    with task.artifact("loss.svg") as sink:
        sink.write(line_plot({"training": (rounds, losses)}, x_label="round", y_label="loss"))

The same numbers give the same bytes. A value that is None or not finite is left out. Only the
standard library is used, since importing a plotting library would add a second to a job's start.
"""

from plait.figures.bars import bar_plot
from plait.figures.flow import flow_diagram
from plait.figures.forest import Estimate, forest_plot
from plait.figures.plots import calibration_plot, line_plot, survival_plot

__all__ = [
    "Estimate",
    "bar_plot",
    "calibration_plot",
    "flow_diagram",
    "forest_plot",
    "line_plot",
    "survival_plot",
]
