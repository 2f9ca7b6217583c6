"""Strikes real jobs with random faults, and compares what they give with undisturbed runs.

A trial's job, fault and moment follow from the seed and its number alone, so it can be run again
by itself. A fault counts only if the job was still running when it struck.

Undisturbed runs have no reducer, and half of the trials have one, so the routes are compared too.
"""

import time
from dataclasses import dataclass
from random import Random

from plait import PlaitError
from tests.chaos.faults import FAULTS, kill_the_reducer
from tests.chaos.jobs import GUARDED_SITE, JOBS, write_data
from tests.support.routes import EVERY_ROUTE
from tests.support.scene import open_scene

LEASE = 2.0
HUNG_SECONDS = 90
_TRIES = 8


@dataclass(frozen=True)
class Trial:
    """`problem` is None if the job gave the undisturbed bytes and left nothing behind."""

    number: int
    job: str
    fault: str
    attempts: int
    problem: str | None

    def __str__(self):
        what = f"{self.number:3d}  {self.job:26}{self.fault.replace('_', ' '):35}"
        return f"{what}attempts: {self.attempts}  {self.problem or 'same bytes'}"


def run_trials(folder, seed, numbers, jobs=tuple(JOBS)):
    write_data(folder)
    with open_scene(folder, LEASE, EVERY_ROUTE) as scene:
        scene.policies[GUARDED_SITE] = "guarded"
        scene.mend()
        baselines = {}
        for number in numbers:
            random = Random(f"{seed}/{number}")
            name = random.choice(jobs)
            if name not in baselines:
                _set_reducer(scene, False)
                baselines[name] = _undisturbed(scene, name)
            # In turn, so that even a short run meets many kinds of fault.
            fault = FAULTS[(seed + number) % len(FAULTS)]
            _set_reducer(scene, fault is kill_the_reducer or random.random() < 0.5)
            yield _trial(scene, number, name, fault, random, *baselines[name])


def _set_reducer(scene, is_wanted):
    scene.wants_reducer = is_wanted
    if not is_wanted:
        scene.reducer.kill()
    scene.mend()


def _outputs(job):
    return job.result_bytes(HUNG_SECONDS), job.artifacts()


def _undisturbed(scene, name):
    """The job to submit, its outputs and its seconds."""
    spec = JOBS[name]
    if model := spec["params"].get("model"):
        fitted = scene.client.submit(JOBS[model]).wait(HUNG_SECONDS)
        spec = spec | {"params": spec["params"] | {"model": fitted.id}}
    job = scene.client.submit(spec)
    outputs, ended = _outputs(job), job.status()
    return spec, outputs, (ended.ended_at - ended.started_at).total_seconds()


def _trial(scene, number, name, fault, random, spec, expected, seconds):
    spec = spec | {"checkpoint_seconds": random.choice([0, 0.1, 0.1, 30])}
    delay, problem, has_struck = random.uniform(0, seconds), None, False
    for _ in range(_TRIES):
        job = scene.client.submit(spec)
        time.sleep(delay)
        has_struck = not job.status().ended and fault(scene, random)
        scene.front.mend()
        scene.add_missing_workers()
        try:
            if _outputs(job) != expected:
                problem = f"job {job.id} gave other bytes"
        except PlaitError as error:
            problem = str(error)
        attempts = job.cancel().attempt
        scene.mend()
        scene.assert_clean()
        if has_struck or problem:
            return Trial(number, name, fault.__name__, attempts, problem)
        delay /= 2
    return Trial(number, name, fault.__name__, attempts, "the fault never found a running job")
