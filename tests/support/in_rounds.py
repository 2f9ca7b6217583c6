"""An algorithm with the loop and the checkpoints of `federate`, which needs no PyTorch.

In each round a site's speed grows by its column's mean, and the model by the sum of the speeds.
"""

import time

import numpy as np

import plait
from plait.fields import Params
from plait.task.rounds import Rounds

MARKER = "the site's own speed"


class RoundsParams(Params):
    rounds: int = 3
    pause: float = 0
    column: str = "x"


class _Training:
    def __init__(self):
        self.model, self.speed = np.zeros(1), 0.0

    def write_model(self, sink):
        sink.write(self.model.tobytes())

    def model_state(self):
        return self.model

    def shared_state(self):
        return None

    def own_state(self):
        return {MARKER: self.speed}

    def restore(self, model, shared, own):
        self.model = np.frombuffer(model.read()).copy()
        self.speed = own[MARKER] if own else 0.0


@plait.algorithm("rounds", params=RoundsParams, secure=True)
def rounds(task, params):
    mean = task.data.matrix([params.column]).local.mean()
    training, loop = _Training(), Rounds(task)
    lost = loop.restore(training)
    for _ in loop.run(params.rounds, training, "model.bin"):
        time.sleep(params.pause)
        training.speed += mean
        training.model += task.data.sum(training.speed)
    if task.rank == 0:
        with task.artifact("model.bin") as sink:
            training.write_model(sink)
    return {"model": training.model[0], "lost": lost or []}
