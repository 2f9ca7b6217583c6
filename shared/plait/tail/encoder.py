"""`ThresholdEncoder`: compression with error feedback.

Each update is added to a residual. Every element of the residual that has reached the threshold t
is sent as +t or -t, which is subtracted from it. So what was sent, the residual and what clipping
dropped always add up to the updates, to rounding.

The threshold changes by a small factor each step, towards sending the target share of the elements.
It also jumps up, so that no element exceeds `FAR` thresholds. Otherwise the largest gradients would
be capped alike on every rank, and opposite pulls from two ranks would cancel whichever is stronger.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait.errors import InputError
from plait.tail import codecs
from plait.tail.codecs import FAR, Floats
from plait.tail.update import FLOATS, MAX_SIZE, NonFiniteError, Update, as_floats

Mode = Literal["fixed", "adaptive", "target"]
Codec = Literal["auto", "threshold", "bitmap"]

_DECREASE = 0.5 ** (1 / 20)
_DEFAULT_FRACTION, _ADAPTIVE_FRACTIONS = 3e-3, (1e-4, 1e-2)
_CLIP_EVERY = 5
_LARGEST = float(np.finfo(np.float64).max)


def _check_positive(name: str, value: Any, most: float = math.inf) -> None:
    if value is None or (isinstance(value, Real) and 0 < float(value) <= min(most, _LARGEST)):
        return
    limit = "finite" if most == math.inf else f"at most {most:g}"
    raise InputError(f"{name} must be above 0 and {limit}, not {value!r}")


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


class _Counts(NamedTuple):
    """How many elements reach 1, 2 and `FAR` times the threshold, and how many are finite."""

    over: int
    over_twice: int
    over_far: int
    finite: int


class _TargetRange(NamedTuple):
    """The fewest and the most elements that a step should send."""

    low: float
    high: float

    @classmethod
    def of(cls, mode: Mode, size: int, fraction: float | None) -> "_TargetRange":
        if fraction is not None:
            return cls(fraction * size, fraction * size)
        low, high = _ADAPTIVE_FRACTIONS if mode == "adaptive" else (_DEFAULT_FRACTION,) * 2
        return cls(max(low * size, 1), max(high * size, 1))

    def jump(self, sizes: Floats, threshold: float, counts: _Counts) -> float:
        """A threshold that no element exceeds `FAR` times. If many do, it is a quantile."""
        least = float(sizes.max()) / FAR
        if counts.over_far <= min(self.high, counts.over / 2):
            return least
        count = max(math.ceil(min(math.sqrt(self.low * self.high), counts.over / 2)), 1)
        return max(float(np.partition(sizes[sizes >= threshold], -count)[-count]), least)

    def factor(self, counts: _Counts) -> float:
        """What to multiply the threshold by for the next step.

        An element moves by at most one threshold a step. So if most of those sent would still be
        above it afterwards, the threshold rises, however few they are.
        """
        if counts.over > self.high or 2 * counts.over_twice > counts.over:
            return 1 / _DECREASE
        return _DECREASE if counts.over < self.low else 1.0


class ThresholdEncoder:
    """Turns updates of `size` elements into small messages, and remembers what is still to send.

    By default the threshold starts from the first update and aims at sending 0.3% of the elements a
    step, or `fraction`. A `threshold` alone is fixed; with a `fraction` or `mode="adaptive"` it is
    the initial value. `clip=5` clips the residual to 5 thresholds every fifth step. The residual
    has the precision of the first update, unless `dtype` is given.

        encoder = plait.ThresholdEncoder(weights.size, fraction=0.05)
        encoder.encode(-0.1 * gradient).add_into(weights)
    """

    def __init__(
        self,
        size: int,
        threshold: float | None = None,
        *,
        mode: Mode | None = None,
        fraction: float | None = None,
        clip: float | None = None,
        codec: Codec = "auto",
        dtype: DTypeLike | None = None,
    ) -> None:
        if not isinstance(size, int | np.integer) or not 0 <= size <= MAX_SIZE:
            raise InputError(f"size must be a whole number from 0 to {MAX_SIZE}, not {size!r}")
        mode = mode or ("fixed" if threshold is not None and fraction is None else "target")
        _check_choice("mode", mode, Mode)
        _check_choice("codec", codec, Codec)
        _check_positive("threshold", threshold)
        _check_positive("fraction", fraction, most=1)
        _check_positive("clip", clip)
        if mode == "fixed" and threshold is None:
            raise InputError("mode 'fixed' needs a threshold")
        if mode != "target" and fraction is not None:
            raise InputError(f"a fraction goes with mode 'target', not {mode!r}")
        if dtype is not None and dtype not in FLOATS:
            raise InputError(f"dtype must be float32 or float64, not {dtype!r}")
        self.size: int = int(size)
        self.mode, self.steps = mode, 0
        self.threshold = None if threshold is None else float(threshold)
        """What the next step will use. None until an update has set the scale."""
        self.residual: Floats = np.zeros(self.size, np.float32 if dtype is None else dtype)
        """What has not been sent."""
        self.dropped: Floats | None = None if clip is None else np.zeros_like(self.residual)
        """The sum of what clipping has cut off."""
        self._target = _TargetRange.of(mode, self.size, fraction)
        self._clip, self._codec, self._has_dtype = clip, codec, dtype is not None

    def encode(self, update: ArrayLike) -> Update:
        """The message for this step, which may be empty. A refused update changes nothing."""
        residual, values = self._operands(update)
        t = self._rounded(self.threshold or 0.0, residual)
        counts = self._count(residual, values, t)
        if counts.finite < self.size:
            raise NonFiniteError("an update holds a NaN or an infinity, or overflows the residual")
        is_unset = self.threshold is None
        if counts.over_far and self.mode != "fixed":
            sizes = np.abs(residual + values)
            t = self._rounded(self._target.jump(sizes, float(t), counts), residual)
            counts, is_unset = self._count(residual, values, t), False
        message = self._extract(residual, values, t, counts.over)
        self.residual, self._has_dtype = residual, True
        self.steps += 1
        if not is_unset:
            if self._clip is not None and self.steps % _CLIP_EVERY == 0:
                self._clip_residual(min(self._clip * float(t), float(np.finfo(residual.dtype).max)))
            if self.mode != "fixed":
                self.threshold = float(t) * self._target.factor(counts)
        return message

    def _operands(self, update: ArrayLike) -> tuple[Floats, Floats]:
        values = as_floats(update)
        if values.size != self.size:
            raise InputError(f"the encoder takes {self.size} elements, not {values.size}")
        residual = self.residual
        if residual.shape != (self.size,):
            raise InputError(f"the residual must keep its shape of ({self.size},)")
        if not self._has_dtype:
            residual = residual.astype(values.dtype, copy=False)
        with np.errstate(over="ignore"):
            return residual, np.ascontiguousarray(values, residual.dtype).reshape(-1)

    @staticmethod
    def _rounded(threshold: float, residual: Floats) -> np.floating[Any]:
        """The threshold in the residual's precision, so that sender and receiver agree exactly."""
        limits = np.finfo(residual.dtype)
        low, high = 2 * float(limits.tiny), float(limits.max) / FAR
        return residual.dtype.type(min(max(threshold, low), high))

    @staticmethod
    def _count(residual: Floats, values: Floats, t: np.floating[Any]) -> _Counts:
        return _Counts(*codecs.tally(residual, values, t, 2 * t, FAR * t))

    def _extract(self, residual: Floats, values: Floats, t: Any, count: int) -> Update:
        length = codecs.bitmap_words(self.size)
        if self._codec == "bitmap" or (self._codec == "auto" and count > length):
            bits = np.empty(length, np.uint32)
            codecs.encode_bitmap(residual, values, t, t / 2, bits)
            return Update("bitmap", self.size, bits.view(np.uint8), float(t), residual.itemsize)
        words = np.empty(count, np.int32)
        words = words[: codecs.encode_threshold(residual, values, t, words)]
        return Update("threshold", self.size, words.view(np.uint8), float(t), residual.itemsize)

    def _clip_residual(self, limit: float) -> None:
        assert self.dropped is not None
        kept = np.clip(self.residual, -limit, limit)
        self.dropped = self.dropped + (self.residual - kept)
        self.residual[:] = kept

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state that `encode` changes."""
        return {
            "residual": self.residual.copy(),
            "dropped": None if self.dropped is None else self.dropped.copy(),
            "threshold": self.threshold,
            "steps": self.steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        residual = as_floats(state["residual"])
        if residual.shape != (self.size,):
            raise InputError(f"the state is for {residual.size} elements, not {self.size}")
        if residual.dtype == self.residual.dtype:
            self.residual[:] = residual
        else:
            self.residual = residual.copy()
        if self.dropped is not None and state["dropped"] is not None:
            self.dropped = np.array(state["dropped"])
        self.threshold, self.steps = state["threshold"], state["steps"]
        self._has_dtype |= self.steps > 0
