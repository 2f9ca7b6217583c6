"""A PyTorch classifier as a Plait job. A run that lost a worker saves the same bytes."""

import itertools
import math
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch._dynamo  # DDP needs it. Imported here, it loads once a worker and not once a task.
from pydantic import BaseModel, Field, PositiveInt
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import plait
import plait.torch
from plait.errors import InputError


class ClassifierParams(BaseModel):
    label: str
    features: list[str] | None = None
    hidden: list[PositiveInt] = [128, 128]
    dropout: float = Field(default=0.1, ge=0, lt=1)
    epochs: PositiveInt = 20
    batch_size: PositiveInt = Field(default=128, description="Rows a step, over all sites.")
    learning_rate: float = Field(default=1e-3, gt=0)
    compress: bool = True


def build_network(inputs: int, classes: int, params: ClassifierParams) -> torch.nn.Sequential:
    widths, layers = [inputs, *params.hidden], []
    for before, after in itertools.pairwise(widths):
        layers += [
            torch.nn.Linear(before, after),
            torch.nn.ReLU(),
            torch.nn.Dropout(params.dropout),
        ]
    return torch.nn.Sequential(*layers, torch.nn.Linear(widths[-1], classes))


def share(rows: int, batch: int, batches: int) -> range:
    """Every part goes through its rows once an epoch, so a large part weighs more in each batch."""
    return range(rows * batch // batches, rows * (batch + 1) // batches)


@plait.algorithm(
    "torch_classifier", params=ClassifierParams, discloses="the gradients of small batches"
)
def torch_classifier(task: plait.Task, params: ClassifierParams) -> dict[str, Any]:
    """A PyTorch network that predicts a column's class."""
    data = task.data.matrix(
        params.features, label=params.label, classes=True, center=True, scale=True, sparse=False
    )
    x, y = torch.tensor(data.local, dtype=torch.float32), torch.tensor(data.label).long()
    classes, counts = data.encoding.label.level_names(), [part.used for part in data.counts]
    batches = min(math.ceil(sum(counts) / params.batch_size), max(counts))

    torch.manual_seed(int(task.rng.integers(2**63)))
    network = build_network(x.shape[1], len(classes), params)
    optimizer = torch.optim.Adam(network.parameters(), params.learning_rate)

    with plait.torch.process_group(task.group) as group:
        model = DistributedDataParallel(network, process_group=group)
        residuals = plait.torch.ThresholdState(group)
        if params.compress:
            model.register_comm_hook(residuals, plait.torch.threshold_hook)

        # The epoch's order of rows and the step's number are the position in the data.
        state = task.state(network=network, optimizer=optimizer, residuals=residuals, order=None)
        for step in task.steps(params.epochs * batches):
            # task.rng is seeded by the step, so dropout draws the same after a failure.
            torch.manual_seed(int(task.rng.integers(2**63)))
            batch = step % batches
            if batch == 0:
                state.order = task.rng.permutation(len(y))
            rows = state.order[share(len(y), batch, batches)]
            everyones_rows = sum(len(share(count, batch, batches)) for count in counts)

            optimizer.zero_grad()
            loss = cross_entropy(model(x[rows]), y[rows], reduction="sum")
            # DDP takes the mean over the ranks, and this makes it the mean over the rows.
            (loss * task.size / everyones_rows).backward()
            if not all(p.grad.isfinite().all() for p in network.parameters()):
                raise InputError(f"a gradient is not finite at step {step}; lower learning_rate")
            optimizer.step()
            task.report(epoch=(step + 1) / batches)

    with torch.no_grad():
        scores = network.eval()(x)
    sums = [cross_entropy(scores, y, reduction="sum").item(), (scores.argmax(1) == y).sum().item()]
    loss, accuracy = task.group.all_reduce(np.array(sums)) / sum(counts)
    if task.rank == 0:
        metadata = {"encoding": data.encoding.model_dump_json()}
        with task.artifact("model.safetensors") as file:
            file.write(safetensors.torch.save(network.state_dict(), metadata))
    return {"classes": classes, "loss": loss, "accuracy": accuracy}
