"""The end of a round: the sites' updates are summed, and the shared model takes a step.

An *update* is a site's weights after its training less the shared ones, times the site's share of
the total weight. Updates are summed one run of the flat array at a time, so that the exchange
needs little memory beside the shared weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch

from plait.errors import InputError
from plait.federation.pooling.gate import Gate
from plait.torch.shared_model import Array, SharedModel

StrategyName = Literal["fedavg", "fedprox", "diloco"]

# Each run costs round trips, so there are few, and a small model has one.
_RUNS, _MIN_RUN = 8, 1 << 18
_BLOCK = 256
_MAX_SITES_IN_8_BITS = 16


@dataclass(frozen=True)
class Strategy:
    """How the sites train and their updates are applied.

    `fedavg` adds the weighted mean of the updates. `fedprox` also adds `mu` / 2 times the squared
    distance from the shared weights to each site's loss. `diloco` takes a step of SGD with Nesterov
    momentum along the mean. With `compress`, updates are sent as 8-bit integers.
    """

    name: StrategyName = "fedavg"
    mu: float = 0.01
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    compress: bool = False

    def __post_init__(self) -> None:
        if self.name not in get_args(StrategyName):
            raise InputError(f"unknown strategy {self.name!r}; use fedavg, fedprox or diloco")
        if not (0 <= self.mu < math.inf and 0 < self.outer_lr < math.inf):
            raise InputError("`mu` must be at least 0, and `outer_lr` above 0")
        if not 0 <= self.outer_momentum < 1:
            raise InputError("`outer_momentum` must be at least 0 and below 1")


def runs(length: int) -> Iterator[slice]:
    """The runs in which a flat array is sent."""
    step = max(_MIN_RUN, math.ceil(length / _RUNS / _BLOCK) * _BLOCK)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


class Averager:
    """Collective. `momentum` is the same at all sites."""

    def __init__(
        self, shared: SharedModel, strategy: Strategy, gate: Gate, rng: np.random.Generator
    ) -> None:
        self._shared, self._strategy, self._gate, self._rng = shared, strategy, gate, rng
        self.momentum = np.zeros_like(shared.weights) if strategy.name == "diloco" else None
        self._runs = list(runs(len(shared.weights)))
        self._scratch = np.empty_like(shared.weights[self._runs[0]])

    def is_finite(self) -> bool:
        """Whether all that the site's training has left is finite. It sends nothing."""
        shared = self._shared
        # A sum is finite only if all its terms are, and takes one pass.
        sums = [
            p.detach().sum(dtype=torch.promote_types(p.dtype, torch.float32))
            for p in shared.parameters.values()
        ]
        moved = [self._buffer_update(name, own) for name, own in shared.own_buffers().items()]
        return all(map(math.isfinite, sums)) and all(m.isfinite().all() for m in moved)

    def average(self, share: float) -> None:
        """Move the shared model by the sites' updates, and give it to the site's own."""
        shared = self._shared
        for run in self._runs:
            weights = shared.weights[run]
            update = self._scratch[: len(weights)]
            start, target = torch.from_numpy(weights), torch.from_numpy(update)
            for own, place in shared.pieces(run):
                torch.sub(own.cpu(), start[place], out=target[place])
            update *= share
            if self._strategy.compress:
                self._sum_compressed(update)
            else:
                self._gate.sum(update, out=update)
            if self.momentum is not None:
                momentum = self.momentum[run]
                momentum *= self._strategy.outer_momentum
                momentum += update
                update += self._strategy.outer_momentum * momentum
                update *= self._strategy.outer_lr
            weights += update
        self._average_buffers(share)
        shared.apply()

    def _sum_compressed(self, update: Array) -> None:
        """Sum small integers, which works under masks too. Nothing is clipped.

        Each block has a step at which the sum of the sites' largest entries fits the integers.
        Rounding is random and unbiased, and moves a site's entry by less than one step.
        """
        sites = self._gate.size
        dtype = np.int8 if sites <= _MAX_SITES_IN_8_BITS else np.int16
        starts = np.arange(0, len(update), _BLOCK)
        peaks = np.maximum.reduceat(np.abs(update), starts).astype(np.float64)
        step = (self._gate.sum(peaks) / (np.iinfo(dtype).max - 1 - sites)).astype(update.dtype)
        step[step < np.finfo(update.dtype).tiny] = np.finfo(update.dtype).tiny
        steps = np.repeat(step, _BLOCK)[: len(update)]
        update /= steps
        update += self._rng.random(len(update), np.float32)
        total = self._gate.sum(np.floor(update, out=update).astype(dtype))
        np.multiply(total, steps, out=update)

    def _buffer_update(self, name: str, own: torch.Tensor) -> torch.Tensor:
        """Empty if the buffer has not changed."""
        before, after = self._shared.buffers[name], own.detach().cpu()
        if torch.equal(before, after):
            return torch.empty(0, dtype=torch.float64)
        # An entry that stays infinite, as in a mask, has not moved.
        return torch.where(before == after, 0, after.double() - before.double()).reshape(-1)

    def _average_buffers(self, share: float) -> None:
        """Buffers take the weighted mean under every strategy. Whole numbers are rounded."""
        shared = self._shared
        if not shared.buffers:
            return
        updates = {n: self._buffer_update(n, own) for n, own in shared.own_buffers().items()}
        if len(shared.changed) < len(updates):
            flags = self._gate.any([len(update) > 0 for update in updates.values()])
            moved = zip(updates, flags, strict=True)
            shared.changed = [name for name, flag in moved if flag or name in shared.changed]
        sizes = [shared.buffers[name].numel() for name in shared.changed]
        if not sizes:
            return
        total = torch.zeros(sum(sizes), dtype=torch.float64)
        places = dict(zip(shared.changed, torch.split(total, sizes), strict=True))
        for name, place in places.items():
            place[: len(updates[name])] = updates[name] * share
        self._gate.sum(total.numpy(), out=total.numpy())
        for name, place in places.items():
            buffer = shared.buffers[name]
            mean = buffer.double() + place.view(buffer.shape)
            buffer.copy_(mean if buffer.is_floating_point() else mean.round())
