"""Stochastic gradient descent, in which each rank works out its own rows' share of every step.

The update is linear in the gradient, so the shares add up to the step of the pooled batch. They are
added exactly, or compressed and sent through a `Tail`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.mlp.examples import Batches, TrainingSet
from plait.algorithms.mlp.network import Float32s, Network
from plait.algorithms.mlp.params import MlpParams
from plait.errors import InputError

_FRACTION = 2e-3
# A small network sends at least this many weights a step, which fit in one packet.
_MIN_SENT = 256
_MAX_FRACTION = 0.25
# Ranks may wait for each other between the task's steps, so with staleness one step holds many.
_STEPS_BETWEEN_SYNCS = 100


class AllReduceExchange:
    def __init__(self, task: Task) -> None:
        self.state: dict[str, Any] = {}
        self._data = task.data

    def share(self, update: Float32s, weights: Float32s) -> None:
        weights += self._data.sum(update, out=update)

    def finish(self, weights: Float32s) -> None:
        """Nothing is outstanding."""


class TailExchange:
    def __init__(self, task: Task, params: MlpParams, size: int) -> None:
        # Imported late, since it loads Numba, which prediction and dense training do not need.
        from plait.tail import Tail, ThresholdEncoder

        fraction = params.fraction or min(max(_FRACTION, _MIN_SENT / size), _MAX_FRACTION)
        self._encoder = ThresholdEncoder(size, fraction=fraction, dtype=np.float32)
        task.data.disclose("compressed updates of the weights")
        self._tail = Tail(task.group, "updates", size, staleness=params.staleness)
        self.state: dict[str, Any] = {"encoder": self._encoder, "tail": self._tail}

    def share(self, update: Float32s, weights: Float32s) -> None:
        self._tail.put(self._encoder.encode(update))
        self._tail.drain_into(weights)

    def finish(self, weights: Float32s) -> None:
        self._tail.finish()
        while self._tail.wait():
            self._tail.drain_into(weights)


def diverged(task: Task, step: int) -> InputError:
    return InputError(
        f"site {task.data.site!r}: the loss is not finite at step {step}; "
        "lower `learning_rate`, or keep `scale` on"
    )


def train(
    task: Task, params: MlpParams, examples: TrainingSet, batches: Batches, network: Network
) -> NDArray[np.float64]:
    """Train `network` in place. Returns the mean loss of the pooled rows during each epoch."""
    weights, total = network.weights, params.epochs * batches.per_epoch
    rate = params.learning_rate or (0.1 if examples.classes else 0.02)
    is_dense = params.exchange == "allreduce"
    exchange = AllReduceExchange(task) if is_dense else TailExchange(task, params, len(weights))
    update, losses = np.empty_like(weights), np.zeros(params.epochs)
    velocity = np.zeros(len(weights) if params.momentum else 0, np.float32)
    task.state(weights=weights, velocity=velocity, losses=losses, **exchange.state)

    def take(step: int) -> None:
        rows, pooled = batches.at(step)
        scale = -rate * (1 - step / total) / pooled
        loss = network.gradient(examples.x[rows], examples.targets[rows], scale, out=update)
        if params.momentum:
            velocity[:] = np.add(update, params.momentum * velocity, out=update)
        # Stop before a value that is not finite can be sent, or saved in a checkpoint.
        if not (np.isfinite(loss) and np.isfinite(update @ update)):
            raise diverged(task, step + 1)
        exchange.share(update, weights)
        if not np.isfinite(weights @ weights):
            raise diverged(task, step + 1)
        losses[step // batches.per_epoch] += loss
        if len(rows):
            task.report(epoch=step // batches.per_epoch + 1, loss=loss / len(rows))

    stride = 1 if params.staleness == 0 else _STEPS_BETWEEN_SYNCS
    for block in task.steps(-(-total // stride)):
        for step in range(block * stride, min((block + 1) * stride, total)):
            take(step)
    exchange.finish(weights)
    return task.data.sum(losses / batches.training_count)
