"""An algorithm that a strict site can run, and that a test can stop at any step."""

import numpy as np

import plait
from tests.support.trials import DescentParams, _stand


@plait.algorithm("counting", params=DescentParams, secure=True)
def counting(task, params):
    own = task.data.matrix([params.column]).local.sum()
    state = task.state(total=np.zeros(1), secret=f"own sum {own}")
    for step in task.steps(params.steps):
        _stand(params.gates, task.rank, "step", step)
        state.total += task.data.sum([own * task.rng.normal()])
    return {"total": state.total}
