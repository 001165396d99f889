"""A model that keeps references to its weights, and a script that trains and evaluates it."""

import types

import torch
from common import Net, batch, loss
from replica import train

STEPS = 4


def train_and_predict(model):
    def work(model, step):
        value = loss(model, step=step)
        value.backward()
        with torch.no_grad():
            return value.detach(), model(batch(step=9))

    return train(model, work, STEPS)


class Holding(Net):
    """Keeps references to a weight of its own unit and to one of an inner unit, and adds `extra(self, x)`."""

    def __init__(self, extra):
        super().__init__()
        own, inner = self.stem.weight, self.blocks[1].up.weight
        self.pair, self.closure = (own, inner), lambda: (own, inner)
        self.nested = {"weights": [types.SimpleNamespace(own=own, inner=inner)]}
        self.extra, self.calls = extra, 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x + 0.1 * self.extra(self, x))
