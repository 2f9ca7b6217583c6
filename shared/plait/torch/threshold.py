"""Threshold compression with error feedback, as a communication hook for DDP.

DDP rebuilds its buckets after a model's first step, so a resumed run takes one step with different
buckets than the original run did. Nothing here depends on the buckets: each parameter has its own
encoder, and the ranks' updates are added in rank order. A checkpoint identifies a parameter by its
position in that first step, which is the same in every run of a model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch._C._distributed_c10d import GradBucket

from plait.collective import Group
from plait.errors import InputError, UsageError
from plait.tail import NonFiniteError, ThresholdEncoder, Update
from plait.torch import operations
from plait.torch.backend import ProcessGroup
from plait.torch.operations import fill, from_bytes, on_host, to_bytes

_NOTHING, _NOT_FINITE = b"", None


class RoundingEncoder:
    """Sends every element as bfloat16, and adds the rounding error to the next gradient."""

    def __init__(self, size: int) -> None:
        self._residual: NDArray[Any] = np.zeros(size, np.float32)

    def encode(self, gradient: NDArray[Any]) -> bytes:
        exact = self._residual + gradient
        rounded = torch.from_numpy(exact).bfloat16()
        sent = rounded.float().numpy()
        if not np.isfinite(sent).all():
            raise NonFiniteError("a gradient holds a NaN or an infinity")
        self._residual = exact - sent
        return to_bytes(rounded).tobytes()

    @staticmethod
    def add_into(message: bytes, target: NDArray[Any], scale: float) -> None:
        sent = from_bytes(np.frombuffer(message, np.uint8), torch.bfloat16).float().numpy()
        target += sent.astype(target.dtype, copy=False) * scale

    def state_dict(self) -> dict[str, Any]:
        return {"residual": self._residual.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._residual = np.array(state["residual"])


@dataclass
class _Slot:
    """One parameter's encoder, with the bucket where the parameter was first seen."""

    bucket: int
    shape: list[int]
    encoder: ThresholdEncoder | RoundingEncoder


class ThresholdState:
    """What `threshold_hook` keeps between steps on one rank, for one model.

    `fraction` is the share of each parameter's elements that a step aims to send. A parameter with
    fewer than `min_elements` is sent whole, as bfloat16: biases and output layers cost little, and
    momentum overshoots where their gradients come late. `clip` bounds the residual to that many
    thresholds.

        model.register_comm_hook(plait.torch.ThresholdState(), plait.torch.threshold_hook)
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        fraction: float = 3e-3,
        min_elements: int = 8192,
        clip: float | None = None,
    ) -> None:
        self.process_group = process_group
        self.bytes_sent = 0
        """The size of the updates that this rank has sent."""
        self._options: dict[str, Any] = {"fraction": fraction, "clip": clip}
        self._min_elements = min_elements
        self._slots: list[_Slot] = []
        self._indices: dict[Tensor, int] = {}
        ThresholdEncoder(1, **self._options)  # refuses bad options now, and not in a backward pass

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals and thresholds, as values that `torch.load` accepts."""

        def saved(encoder: ThresholdEncoder | RoundingEncoder) -> dict[str, Any]:
            return {
                name: torch.tensor(value) if isinstance(value, np.ndarray) else value
                for name, value in encoder.state_dict().items()
            }

        parameters = [
            {"bucket": s.bucket, "shape": list(s.shape), "encoder": saved(s.encoder)}
            for s in self._slots
        ]
        return {"parameters": parameters, "bytes_sent": self.bytes_sent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict` of the same rank, model and DDP options."""
        slots = [self._new_slot(p["bucket"], p["shape"], p["encoder"]) for p in state["parameters"]]
        for parameter, index in self._indices.items():
            if index < len(slots):
                _check_fit(slots[index], self._slots[index].bucket, parameter)
        unsaved = [self._new_slot(s.bucket, s.shape) for s in self._slots[len(slots) :]]
        self._slots = slots + unsaved[: max(len(self._indices) - len(slots), 0)]
        self.bytes_sent = state["bytes_sent"]

    def _new_slot(self, bucket: int, shape: list[int], saved: Any = None) -> _Slot:
        size = torch.Size(shape).numel()
        is_small = size < self._min_elements if saved is None else "threshold" not in saved
        encoder = RoundingEncoder(size) if is_small else ThresholdEncoder(size, **self._options)
        if saved is not None:
            encoder.load_state_dict(
                {n: v.cpu().numpy() if isinstance(v, Tensor) else v for n, v in saved.items()}
            )
        return _Slot(bucket, list(shape), encoder)

    def _slot(self, parameter: Tensor, bucket: int) -> _Slot:
        if parameter not in self._indices:
            index = len(self._indices)
            if index == len(self._slots):
                self._slots.append(self._new_slot(bucket, list(parameter.shape)))
            _check_fit(self._slots[index], bucket, parameter)
            self._indices[parameter] = index
        return self._slots[self._indices[parameter]]

    def _backend(self) -> ProcessGroup:
        backend = dist.group.WORLD if self.process_group is None else self.process_group
        if not isinstance(backend, ProcessGroup):
            raise UsageError(
                'threshold_hook needs the backend "plait"; where that is not the default process '
                "group's, give ThresholdState the group"
            )
        return backend


def _check_fit(slot: _Slot, bucket: int, parameter: Tensor) -> None:
    if (slot.bucket, slot.shape) != (bucket, list(parameter.shape)):
        raise InputError(
            f"the saved ThresholdState is of another model, or of other DDP options: it has shape "
            f"{slot.shape} in bucket {slot.bucket} where this has {list(parameter.shape)} in "
            f"bucket {bucket}"
        )


def _encode(slot: _Slot, gradient: NDArray[Any]) -> bytes | None:
    # DDP discards the result for a parameter that no rank used, so send nothing of its residual.
    if not gradient.any():
        return _NOTHING
    try:
        if isinstance(slot.encoder, RoundingEncoder):
            return slot.encoder.encode(gradient)
        return slot.encoder.encode(gradient).to_bytes()
    except NonFiniteError:
        return _NOT_FINITE


def _average(group: Group, state: ThresholdState, slots: list[_Slot], buffer: Tensor) -> None:
    flat = on_host(buffer).to(torch.promote_types(buffer.dtype, torch.float32))
    sizes = [torch.Size(slot.shape).numel() for slot in slots]
    gradients = [piece.numpy() for piece in torch.split(flat, sizes)]
    own = [_encode(slot, gradient) for slot, gradient in zip(slots, gradients, strict=True)]
    state.bytes_sent += sum(len(message) for message in own if message)
    small = sum(isinstance(slot.encoder, RoundingEncoder) for slot in slots)
    gathered = group.gather_data(
        f"threshold_hook on {sum(sizes)} in {len(sizes)} ({small} small)", own
    )
    flat.zero_()
    for messages in gathered:
        for slot, message, gradient in zip(slots, messages, gradients, strict=True):
            if message is _NOT_FINITE:
                # As after a plain all-reduce every rank sees it, and a GradScaler skips the step.
                gradient.fill(np.nan)
            elif message and isinstance(slot.encoder, RoundingEncoder):
                slot.encoder.add_into(message, gradient, 1 / group.size)
            elif message:
                Update.from_bytes(message).add_into(gradient, 1 / group.size)
    fill(buffer, flat.to(buffer.dtype), group.rank)


def threshold_hook(state: ThresholdState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Replace a bucket's gradients by the mean of the ranks' threshold-encoded ones."""
    backend, buffer = state._backend(), bucket.buffer()
    is_uncompressed = buffer.is_sparse or buffer.is_complex()
    slots = [] if is_uncompressed else [state._slot(p, bucket.index()) for p in bucket.parameters()]

    def average() -> None:
        if is_uncompressed:
            operations.all_reduce(backend.group, buffer.div_(backend.group.size), "SUM")
        else:
            _average(backend.group, state, slots, buffer)

    return backend.queue.submit(average, [buffer], buffer).get_future()
