import numpy as np
from plait_ridge import ridge

import plait.testing

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 2))
Y = X @ [2.0, -1.0] + rng.normal(size=90)
PARTS = [{"a": X[rows, 0], "b": X[rows, 1], "y": Y[rows]} for rows in np.s_[:20, 20:60, 60:]]
PARAMS = {"label": "y", "features": ["a", "b"], "penalty": 5.0}


def test_three_sites_give_the_pooled_answer():
    result = plait.testing.run(ridge, PARAMS, parts=PARTS)

    assert result["converged"]
    np.testing.assert_allclose(result["w"], np.linalg.solve(X.T @ X + 5 * np.eye(2), X.T @ Y))


def test_a_failure_changes_no_byte():
    undisturbed = plait.testing.run(ridge, PARAMS, parts=PARTS)
    recovered = plait.testing.run(ridge, PARAMS, parts=PARTS, fail_at=5)

    assert recovered.document == undisturbed.document
