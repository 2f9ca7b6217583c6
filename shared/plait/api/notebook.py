"""A job as a notebook shows it."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from plait.api.schemas import Artifact, Job

_MAX_FIGURES = 12
_MAX_FIGURE_BYTES = 4 << 20
_MAX_ROWS = 60


def figure_names(artifacts: Iterable[Artifact]) -> list[str]:
    """The SVG artifacts that are small enough to show. The cohort's flow comes last."""
    names = [a.name for a in artifacts if a.name.endswith(".svg") and a.size <= _MAX_FIGURE_BYTES]
    return sorted(names, key=lambda name: name == "flow.svg")[:_MAX_FIGURES]


def job_html(job: Job, result: Mapping[str, Any] | None, figures: Mapping[str, bytes]) -> str:
    """Figures go in as images, where a script in them cannot run."""
    notes = [*job.warnings, *(awaited.reason for awaited in job.waiting_for)]
    notes += [job.error.message] if job.error else []
    if result and isinstance(result.get("warnings"), list):
        notes += map(str, result["warnings"])
    parts = [f"<p><b>{escape(job.name or job.algorithm)}</b> {escape(job.id)}: {job.state}</p>"]
    parts += [f"<p>&#9888; {escape(note)}</p>" for note in notes]
    for name, figure in figures.items():
        address = f"data:image/svg+xml;base64,{b64encode(figure).decode()}"
        parts.append(f'<p><img alt="{escape(name)}" src="{address}"></p>')
    if result:
        parts.append(_table(job.algorithm, result))
    # The classes keep a notebook from reading text between dollar signs as TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(algorithm: str, result: Mapping[str, Any]) -> str:
    from plait.api.tables import result_table  # Polars is slow to import.

    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = ("" if c is None else f"{c:.6g}" if isinstance(c, float) else str(c) for c in cells)
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"

    table = result_table(algorithm, result)
    shown = table[:_MAX_ROWS, :_MAX_ROWS]
    body = "".join(line("td", row) for row in shown.iter_rows())
    rest = "" if shown.shape == table.shape else "<p>job.table() has the rest.</p>"
    return f"<table><thead>{line('th', shown.columns)}</thead><tbody>{body}</tbody></table>{rest}"
