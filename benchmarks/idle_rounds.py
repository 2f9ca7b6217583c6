"""A federated model whose training does next to nothing, so that a round is all overhead."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import plait.torch
from benchmarks.processes import peak_memory
from plait.fields import Params

WIDTH, LAYERS = 740, 20
WEIGHTS = LAYERS * WIDTH * (WIDTH + 3)


class IdleParams(Params):
    rounds: int
    strategy: str = "fedavg"
    compress: bool = False


@plait.algorithm("idle_rounds", params=IdleParams, secure=True)
def idle_rounds(task: plait.Task, params: IdleParams) -> dict[str, Any]:
    """Each rank's times in `train`, and how far its memory rose above that of training alone."""
    task.data.mask()
    with plait.torch.seeded(task.seed):
        layers = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(LAYERS))
        model = nn.Sequential(*(layer for pair in layers for layer in pair))
    spans = []

    @torch.no_grad()
    def train(model: nn.Module, round: int) -> float:
        began = time.monotonic()
        for parameter in model.parameters():
            parameter.mul_(0.999 - 1e-5 * task.rank * round)
        model(torch.randn(2, WIDTH))
        spans.append((began, time.monotonic()))
        return 1.0

    with plait.torch.seeded(task.seed):
        train(model, 0)
    spans.clear()
    before = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024
    strategy = plait.torch.Strategy(params.strategy, compress=params.compress)
    plait.torch.federate(task, model, train, params.rounds, strategy=strategy)
    own = {"spans": spans, "memory": peak_memory() - before}
    return {"ranks": task.data.reveal("times and memory", own)}
