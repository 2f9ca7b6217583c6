import pytest

from plait.task import load_algorithms
from tests.chaos.jobs import JOBS
from tests.chaos.runner import run_trials


def test_every_built_in_algorithm_has_a_job():
    built_in = {name for name, known in load_algorithms().items() if known.builtin}
    # It needs PyTorch, so tests/torch/test_long_jobs.py kills its workers. "rounds" has its loop.
    assert built_in - {job["algorithm"] for job in JOBS.values()} == {"finetune"}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_slice_of_random_faults_changes_no_result(tmp_path):
    trials = list(run_trials(tmp_path, seed=0, numbers=range(1, 10)))
    assert [str(trial) for trial in trials if trial.problem] == []
    assert any(trial.attempts > 1 for trial in trials)
