import pytest

from tests.chaos.runner import run_trials


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_slice_of_random_faults_changes_no_result(tmp_path):
    trials = list(run_trials(tmp_path, seed=0, numbers=range(1, 9)))
    assert [str(trial) for trial in trials if trial.problem] == []
    assert any(trial.attempts > 1 for trial in trials)
