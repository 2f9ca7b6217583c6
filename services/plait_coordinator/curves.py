"""The history of the metrics that a job's rank 0 reports.

Each heartbeat offers a sample, which is kept only if its step is 2% past the last one kept. So a
curve stays short and is rarely written, however long the job runs.
"""

from plait.api.schemas import Curve
from plait.api.work import Progress
from plait_coordinator.store.journal import Journal

_KIND, _NAME = "curves", "rank-0"
_GROWTH = 1.02

Sample = tuple[int, dict[str, float | None]]


def _samples(journal: Journal, job: str) -> list[Sample]:
    return list(journal.records(job, _KIND).get(_NAME, {}).get("samples", ()))


def _up_to(samples: list[Sample], progress: Progress) -> list[Sample]:
    """The samples, ending with `progress`. Those of steps that were rolled back are dropped."""
    earlier = [sample for sample in samples if sample[0] < progress.step]
    return [*earlier, (progress.step, dict(progress.metrics))]


def sample(journal: Journal, job: str, progress: Progress) -> None:
    if not progress.metrics:
        return
    samples = _samples(journal, job)
    if not samples or not samples[-1][0] <= progress.step <= samples[-1][0] * _GROWTH:
        journal.put_record(job, _KIND, _NAME, {"samples": _up_to(samples, progress)})


def curves(journal: Journal, job: str, latest: Progress) -> list[Curve]:
    found: dict[str, Curve] = {}
    for step, metrics in _up_to(_samples(journal, job), latest):
        for name, value in metrics.items():
            if value is not None:
                curve = found.setdefault(name, Curve(name=name, steps=[], values=[]))
                curve.steps.append(step)
                curve.values.append(value)
    return list(found.values())
