import torch
from torch import nn

import plait.torch


@plait.algorithm("federated_classifier", secure=True)
def federated_classifier(task, params):
    """A small network that tells a penguin's sex from its measurements."""
    data = task.data.matrix(label="sex", classes=True, missing="drop", center=True, scale=True)
    x, y = torch.tensor(data.local).float(), torch.tensor(data.label).long()
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def train(model, round):
        for rows in torch.randperm(len(y)).split(16):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
        return loss

    return plait.torch.federate(task, model, train, rounds=20, weight=len(y))
