"""The tensors that training changes, as all sites have them between two rounds.

Those are the parameters that need gradients, and the buffers that some site has changed, such as
batch norm's. The shared values of the parameters are one flat array in host memory, in float32
even for a model in half precision. Arithmetic on it is NumPy's, which rounds alike on every CPU.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray

from plait.errors import InputError, UsageError
from plait.task.rounds import digest_of

Array = NDArray[Any]


class SharedModel:
    """`weights` and `buffers` hold the shared values. `model` has the site's own during a round.

    `names` gives a tensor's name in the model's file, where that differs.
    """

    def __init__(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:
        self.model, self._names = model, names
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise UsageError("the model has no parameter that needs a gradient")
        if not all(p.is_floating_point() for p in self.parameters.values()):
            raise UsageError("federate() takes only real parameters")
        is_double = any(p.dtype == torch.float64 for p in self.parameters.values())
        ends = list(accumulate((p.numel() for p in self.parameters.values()), initial=0))
        self._spans = dict(zip(self.parameters, map(range, ends, ends[1:]), strict=True))
        self.weights: Array = np.empty(ends[-1], np.float64 if is_double else np.float32)
        for name, parameter in self.parameters.items():
            self.view(name).copy_(parameter.detach())
        self.buffers = {n: b.detach().cpu().clone() for n, b in self.own_buffers().items()}
        self.changed: list[str] = []
        self._layout = self._current_layout()
        frozen = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        shapes = {name: list(p.shape) for name, p in self.parameters.items()}
        # One tensor at a time, since each is copied if it is on a GPU.
        self.base = digest_of([shapes, [*map(digest_of, (frozen | self.buffers).items())]])
        """A digest of all that must be equal at the start: shapes, frozen weights and buffers."""

    def view(self, name: str) -> torch.Tensor:
        """A parameter's shared values, without a copy."""
        span = self._spans[name]
        flat = torch.from_numpy(self.weights[span.start : span.stop])
        return flat.view(self.parameters[name].shape)

    def own_buffers(self) -> dict[str, torch.Tensor]:
        """The model's persistent buffers, which training may have replaced by other objects."""
        persistent = self.model.state_dict(keep_vars=True)
        return {name: b for name, b in self.model.named_buffers() if name in persistent}

    def check_layout(self) -> None:
        if self._current_layout() != self._layout:
            raise UsageError(
                "train() changed a frozen parameter, or which parameters there are or need "
                "gradients; only those that need gradients at the start are shared"
            )

    def _current_layout(self) -> list[Any]:
        parameters = self.model.named_parameters()
        layout = [(n, id(p), p.requires_grad or str(p._version)) for n, p in parameters]
        return [layout, {name: buffer.shape for name, buffer in self.own_buffers().items()}]

    def pieces(self, run: slice) -> Iterator[tuple[torch.Tensor, slice]]:
        """The site's own values in a run of the flat array, each with its place within the run."""
        for name, span in self._spans.items():
            start, stop = max(span.start, run.start), min(span.stop, run.stop)
            if start < stop:
                flat = self.parameters[name].detach().reshape(-1)
                own = flat[start - span.start : stop - span.start]
                yield own, slice(start - run.start, stop - run.start)

    def apply(self) -> None:
        """Give the site's model the shared values."""
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self.view(name))
        own = self.own_buffers()
        for name in self.changed:
            own[name].detach().copy_(self.buffers[name])

    def tensors(self, all_buffers: bool = False) -> dict[str, torch.Tensor]:
        """What the model's file holds."""
        tensors = {name: self.view(name) for name in self.parameters}
        tensors |= self.buffers if all_buffers else {n: self.buffers[n] for n in self.changed}
        return {self._names.get(name, name): tensor for name, tensor in tensors.items()}

    def write(self, sink: IO[bytes], all_buffers: bool = False) -> None:
        tensors = {name: t.contiguous() for name, t in self.tensors(all_buffers).items()}
        # Through a file, since `save` would hold a second copy of the weights.
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file(tensors, path := f"{folder}/model", {"format": "pt"})
            with open(path, "rb") as file:  # noqa: PTH123
                shutil.copyfileobj(file, sink)

    def read(self, source: IO[bytes], changed: list[str]) -> None:
        self.changed = changed
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            try:
                with safetensors.safe_open(copy.name, "pt") as file:
                    for name, tensor in self.tensors().items():
                        tensor.copy_(file.get_tensor(name))
            except (safetensors.SafetensorError, RuntimeError):
                raise InputError("the checkpoint's model is damaged") from None
        self.apply()
