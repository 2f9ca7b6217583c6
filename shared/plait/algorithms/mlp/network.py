"""A network of dense layers with ReLU between them, whose weights are one flat float32 array."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Float32s = NDArray[np.float32]

_ELEMENTS_AT_ONCE = 1 << 21


class Layer(NamedTuple):
    """Views of a flat array. `weight` is inputs by outputs."""

    weight: Float32s
    bias: Float32s


def count_weights(widths: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


def _layers(flat: Float32s, widths: Sequence[int]) -> Iterator[Layer]:
    start = 0
    for inputs, outputs in pairwise(widths):
        block = flat[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        yield Layer(block[:-1], block[-1])
        start += block.size


def losses(outputs: NDArray[Any], targets: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's loss, and its slope in the outputs.

    One output is a regression, with half the squared error. Several are the scores of classes.
    """
    if outputs.shape[1] == 1:
        errors = outputs - targets[:, None]
        return errors[:, 0] ** 2 / 2, errors
    logs, own = special.log_softmax(outputs, axis=1), (np.arange(len(targets)), targets)
    slopes = np.exp(logs)
    slopes[own] -= 1
    return -logs[own], slopes


class Network:
    """`widths` runs from the inputs to the outputs. Rows may be dense or CSR."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = list(widths)
        self.weights: Float32s = np.zeros(count_weights(widths), np.float32)
        self.layers = list(_layers(self.weights, widths))

    def randomize(self, rng: np.random.Generator) -> None:
        for layer in self.layers:
            rng.standard_normal(dtype=np.float32, out=layer.weight)
            layer.weight[...] *= np.float32(np.sqrt(2 / sum(layer.weight.shape)))

    def _activations(self, x: Any) -> list[Any]:
        activations = [x]
        for layer in self.layers:
            sums = activations[-1] @ layer.weight + layer.bias
            activations.append(sums if layer is self.layers[-1] else np.maximum(sums, 0, out=sums))
        return activations

    def outputs(self, x: Any) -> NDArray[np.float64]:
        found = np.empty((x.shape[0], self.widths[-1]))
        rows = max(_ELEMENTS_AT_ONCE // max(self.widths[1:]), 1)
        for start in range(0, len(found), rows):
            found[start : start + rows] = self._activations(x[start : start + rows])[-1]
        return found

    def gradient(self, x: Any, targets: NDArray[Any], scale: float, out: Float32s) -> float:
        """The rows' summed loss. `out` gets `scale` times its gradient."""
        *inputs, outputs = self._activations(x)
        by_row, slopes = losses(outputs, targets)
        slopes *= np.float32(scale)
        steps = zip(self.layers, _layers(out, self.widths), inputs, strict=True)
        for layer, change, layer_input in reversed(list(steps)):
            if isinstance(layer_input, np.ndarray):
                np.matmul(layer_input.T, slopes, out=change.weight)
            else:
                change.weight[...] = layer_input.T @ slopes
            slopes.sum(axis=0, out=change.bias)
            if layer_input is not x:
                slopes = slopes @ layer.weight.T * (layer_input > 0)
        return float(by_row.sum(dtype=np.float64))

    def _named(self) -> Iterator[tuple[str, Float32s]]:
        """The tensors, named and shaped as in PyTorch's `Sequential(Linear, ReLU, ..., Linear)`."""
        for index, layer in enumerate(self.layers):
            yield f"{2 * index}.weight", layer.weight.T
            yield f"{2 * index}.bias", layer.bias

    def tensors(self) -> dict[str, Float32s]:
        return {name: np.ascontiguousarray(view) for name, view in self._named()}

    def load(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        for name, view in self._named():
            if tensors[name].shape != view.shape:
                raise ValueError(f"{name} has shape {tensors[name].shape}, not {view.shape}")
            view[...] = tensors[name]
