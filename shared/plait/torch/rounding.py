"""For a parameter whose gradient must not come late: bfloat16 with error feedback."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from plait.tail import NonFiniteError
from plait.torch.tensors import from_bytes, to_bytes


class RoundingEncoder:
    """Sends every element at every step, and adds what rounding lost to the next gradient."""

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
