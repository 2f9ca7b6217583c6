"""A model and simulated data, for scripts that know nothing of Plait.

Each script trains for two epochs. It saves its weights, and the rows of each batch that it saw.
"""

import os
import sys

import torch

ROWS, BATCH, EPOCHS, RATE = 32, 4, 2, 0.1
_generator = torch.Generator().manual_seed(0)
X = torch.randn(ROWS, 5, generator=_generator)
Y = torch.randn(ROWS, 3, generator=_generator)
DATA = [{"rows": row} for row in range(ROWS)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second = torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)
        self.batches = []

    def forward(self, rows):
        self.batches.append(rows.tolist())
        return {
            "loss": torch.nn.functional.mse_loss(self.second(self.first(X[rows]).tanh()), Y[rows])
        }


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)


def save(model, weights=None):
    saved = {"weights": weights or model.state_dict(), "batches": model.batches}
    torch.save(saved, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
