"""State, steps and randomness: a resumed run is the undisturbed run."""

import io
import json
from contextlib import contextmanager

import numpy as np
import pytest

import plait
from plait.errors import InputError, MismatchError, UsageError
from plait.task import HandOver, run_task
from plait.task.state import DamagedCheckpointError, StateSaver
from tests.support.ranks import outcomes_of, run_ranks


class Momentum:
    def __init__(self):
        self.velocity = 0.0

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]


def as_algorithm(function):
    return plait.algorithm(function.__name__)(lambda task, params: function(task))


def noisy_walk(task):
    start = task.rng.random(3)
    state = task.state(w=start, own=0, history=[], momentum=Momentum())
    for step in task.steps(6):
        state.own += task.rank * step
        state.momentum.velocity = 0.5 * state.momentum.velocity + task.rng.random()
        state.w = state.w + task.group.all_reduce(task.rng.random(3) * state.momentum.velocity)
        state.history.append((step, state.w[0]))
    own = task.group.all_gather(state.own)
    return {"w": state.w, "start": start, "own": own, "history": state.history}


def through_aliases(task):
    rng, w, seen, momentum = task.rng, np.zeros(2), {}, Momentum()
    task.state(w=w, seen=seen, momentum=momentum)
    for step in task.steps(6):
        w += rng.random(2)
        seen[step] = momentum.velocity = momentum.velocity + w[0]
    return {"w": w, "seen": seen}


def with_set_up_after_the_state(task):
    state = task.state(w=None, momentum=Momentum())
    w = state.w = np.ones(2)
    state.momentum.velocity = 2.0
    for _ in task.steps(6):
        state.momentum.velocity += 1
        w *= state.momentum.velocity
    return {"w": state.w}


def with_fields_that_come_and_share(task):
    state = task.state(w=np.ones(2))
    for step in task.steps():
        if step == 0:
            state.best = state.w
        state.w += 1
        if step == 5:
            break
    return {"best": state.best, "after": task.rng.random()}


def through_aliases_of_nested_arrays(task):
    w, start = np.zeros(2), np.ones(2)
    state = task.state(model={"layers": [(w, np.zeros(1))], "rebound": start})
    bias = state.model["layers"][0][1]
    for _ in task.steps(6):
        w += 1
        bias += w[0]
        state.model["rebound"] = 2 * state.model["rebound"]
    return {"w": w, "bias": bias, "start": start, "model": state.model}


@pytest.mark.parametrize("fail_at", [1, 5])
def test_arrays_inside_lists_and_dicts_are_restored_in_place_unless_they_were_rebound(fail_at):
    algorithm = as_algorithm(through_aliases_of_nested_arrays)
    assert plait.testing.run(algorithm, tasks=1, fail_at=fail_at) == {
        "w": [6, 6],
        "bias": [21],
        "start": [1, 1],
        "model": {"layers": [[[6, 6], [21]]], "rebound": [64, 64]},
    }


@pytest.mark.parametrize("fail_at", [1, 5])
@pytest.mark.parametrize(
    "function",
    [noisy_walk, through_aliases, with_set_up_after_the_state, with_fields_that_come_and_share],
)
def test_a_resumed_run_gives_the_bytes_of_an_undisturbed_one(function, fail_at):
    algorithm = as_algorithm(function)
    undisturbed = plait.testing.run(algorithm, tasks=3)
    assert plait.testing.run(algorithm, tasks=3, fail_at=fail_at).document == undisturbed.document


def test_a_resumed_run_skips_the_steps_that_were_done_and_loses_what_is_outside_the_state():
    def count(task):
        state, outside = task.state(inside=0), 0
        restored = state.inside
        for _ in task.steps(10):
            state.inside, outside = state.inside + 1, outside + 1
        return {"restored": restored, "inside": state.inside, "outside": outside}

    result = plait.testing.run(as_algorithm(count), tasks=2, fail_at=7)
    assert result == {"restored": 7, "inside": 10, "outside": 3}


def test_random_numbers_differ_by_seed_rank_and_step_and_by_nothing_else():
    def draw(task):
        drawn = [task.rng.random(), *(task.rng.random() for _ in task.steps(3))]
        return {"drawn": task.group.all_gather(drawn)}

    first, again, other = (
        plait.testing.run(as_algorithm(draw), tasks=2, seed=seed)["drawn"] for seed in (0, 0, -1)
    )
    assert first == again
    assert len(set(np.ravel([first, other]))) == 16


def test_a_result_is_plain_json_with_no_bare_nan():
    def finish(task):
        task.report(loss=np.float32(0.5))
        with task.artifact("notes.txt") as sink:
            sink.write(b"kept")
        return {"b": np.array([[1.5, np.nan]]), "a": (np.int8(1), -np.inf), 2: np.True_}

    result = plait.testing.run(as_algorithm(finish), tasks=1)
    assert result.document == b'{"b":[[1.5,null]],"a":[1,null],"2":true}'
    assert (result.artifacts, result.metrics["loss"]) == ({"notes.txt": b"kept"}, 0.5)


@pytest.mark.parametrize(
    ("misuse", "error", "cause"),
    [
        (lambda task: (task.state(), task.state()), UsageError, r"state\(\) is called once"),
        (lambda task: (task.steps(1), task.steps(1)), UsageError, r"steps\(\) is called once"),
        (lambda task: (task.steps(1), task.state()), UsageError, "must come before"),
        (lambda task: task.state(seen={1}), UsageError, "state.seen: cannot send or store set"),
        (lambda task: task.artifact("../x"), UsageError, "no artifact name"),
        (lambda task: task.report(loss="low"), UsageError, "single numbers: loss"),
        (lambda task: [1], UsageError, "returns a dict, not a list"),
        (lambda task: {"x": object()}, UsageError, "cannot hold a object"),
        (lambda task: task.data, InputError, "needs a `dataset`"),
        (lambda task: task.rank and task.group.barrier() or None, MismatchError, "the end of"),  # noqa: RUF021
    ],
)
def test_misuse_is_named(misuse, error, cause):
    with pytest.raises(error, match=cause):
        plait.testing.run(as_algorithm(misuse), tasks=2)


class RecordingHost:
    def __init__(self, stop_after=None, resume_from=None):
        self.checkpoints, self.step = {}, 0
        self._stop_after, self._resume_from = stop_after, resume_from

    def report(self, step, metrics):
        self.step = step

    def report_sums(self, sums):
        assert sums == "plain"

    def is_stopping(self):
        return self._stop_after is not None and self.step >= self._stop_after

    def read_checkpoint(self):
        return self._resume_from and io.BytesIO(self._resume_from)

    @contextmanager
    def write_checkpoint(self, step):
        yield (sink := io.BytesIO())
        self.checkpoints[step] = sink.getvalue()


@as_algorithm
def add_up(task):
    state = task.state(total=0)
    for step in task.steps(400):
        state.total += int(task.group.all_reduce(step))
    return {"total": state.total}


def on_hosts(hosts, seconds):
    return lambda group: run_task(
        add_up,
        {},
        group=group,
        host=hosts[group.rank],
        data=None,
        seed=0,
        checkpoint_seconds=seconds,
    )


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_all_ranks_checkpoint_at_the_same_steps(redis_url, seconds):
    hosts = [RecordingHost() for _ in range(3)]
    run_ranks(redis_url, 3, on_hosts(hosts, seconds))
    steps = list(hosts[0].checkpoints)
    assert [list(host.checkpoints) for host in hosts] == [steps] * 3
    assert steps
    assert seconds or steps == list(range(1, 400))


def test_one_rank_that_must_stop_makes_all_checkpoint_and_hand_over(redis_url):
    hosts = [RecordingHost(), RecordingHost(stop_after=50)]
    assert [type(o) for o in outcomes_of(redis_url, 2, on_hosts(hosts, 3600))] == [HandOver] * 2
    [step] = hosts[0].checkpoints
    assert 50 <= step <= 150
    heirs = [RecordingHost(resume_from=host.checkpoints[step]) for host in hosts]
    document, _ = run_ranks(redis_url, 2, on_hosts(heirs, 3600))
    assert json.loads(document) == {"total": 399 * 400}

    out_of_step = [RecordingHost(resume_from=hosts[0].checkpoints[step]), RecordingHost()]
    with pytest.raises(MismatchError, match="different steps"):
        run_ranks(redis_url, 2, on_hosts(out_of_step, 3600))


def test_a_checkpoint_that_is_cut_short_is_refused():
    sink = io.BytesIO()
    StateSaver({"w": np.ones(4)}).save(sink, 3, {})
    for length in range(len(sink.getvalue())):
        with pytest.raises(DamagedCheckpointError):
            StateSaver({"w": np.ones(4)}).restore(io.BytesIO(sink.getvalue()[:length]))
