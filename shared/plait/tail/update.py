"""`Update`: an array to be added, in one of four forms.

*threshold* and *bitmap* are the encoder's. *dense* is the array itself. *sparse* is values followed
by their int32 indices, which is how a sum of a few encoded updates is stored. The data is checked
once, when an update is made, because the compiled loops do not check bounds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgpack
import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.errors import InputError, TransportError
from plait.tail import codecs
from plait.tail.codecs import PER_WORD, Floats

Kind = Literal["threshold", "bitmap", "dense", "sparse"]

MAX_SIZE = 2**31 - 1
FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_WHOLE_IN_FLOAT32 = 2**24


class NonFiniteError(InputError):
    """An update holds a NaN or an infinity. Nothing was changed."""


def as_floats(values: ArrayLike) -> Floats:
    """`values` as float32 if that holds them, and else as float64."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"an update must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"an update must be an array of real numbers, not of {array.dtype}")
    is_single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return array.astype(np.float32 if is_single else np.float64, copy=False)


def check_target(target: Any, size: int) -> None:
    if not isinstance(target, np.ndarray) or target.dtype not in FLOATS:
        found = target.dtype if isinstance(target, np.ndarray) else type(target).__name__
        raise InputError(f"updates are added into an array of float32 or float64, not {found}")
    if not target.flags.writeable:
        raise InputError("updates cannot be added into a read-only array")
    if target.size != size:
        raise InputError(f"an update of {size} elements does not fit an array of {target.size}")


def _are_sorted_indices(indices: NDArray[Any], size: int) -> bool:
    if not len(indices):
        return True
    return bool(indices[0] >= 0 and indices[-1] < size and (indices[1:] > indices[:-1]).all())


@dataclass(frozen=True, eq=False)
class Update:
    """Something to add to an array of `size` elements. It is falsy if it has no data.

    `width` is the size of a value in bytes: 4 for float32 and 8 for float64.
    """

    kind: Kind
    size: int
    data: NDArray[np.uint8]
    threshold: float = 0.0
    width: int = 4

    def __post_init__(self) -> None:
        if not (isinstance(self.size, int) and self.size >= 0 and self.width in (4, 8)):
            raise InputError("an update's size or width is not valid")
        if self.data.dtype != np.uint8 or self.data.ndim != 1 or not self._is_valid():
            raise InputError(f"the data is no {self.kind} update of {self.size} elements")

    def _is_valid(self) -> bool:
        if self.kind in ("dense", "sparse"):
            if self.kind == "dense" and self.nbytes != self.size * self.width:
                return False
            if self.kind == "sparse" and self.nbytes % (self.width + 4):
                return False
            if not np.isfinite(self._values).all():
                raise NonFiniteError("an update holds a NaN or an infinity")
            return _are_sorted_indices(self._indices, self.size)
        if self.nbytes % 4 or (self.nbytes and not 0 < self.threshold < math.inf):
            return False
        if self.kind == "threshold":
            return _are_sorted_indices(
                np.abs(self.data.view("<i4").astype(np.int64)) - 1, self.size
            )
        words, spare = self.data.view("<u4"), self.size % PER_WORD
        is_whole = self.kind == "bitmap" and len(words) == codecs.bitmap_words(self.size)
        return is_whole and not (spare and int(words[-1]) >> 2 * spare)

    @property
    def _values(self) -> Floats:
        count = self.size if self.kind == "dense" else self.nbytes // (self.width + 4)
        return self.data[: count * self.width].view(f"<f{self.width}")

    @property
    def _indices(self) -> NDArray[np.int32]:
        return self.data[self._values.nbytes :].view("<i4")

    @classmethod
    def dense(cls, values: ArrayLike) -> "Update":
        """A copy of an array."""
        array = as_floats(values).flatten()
        return cls("dense", array.size, array.view(np.uint8), width=array.itemsize)

    @classmethod
    def sum(cls, updates: Iterable["Update"], size: int) -> "Update":
        """The sum, sparse while that is smaller. Whole numbers stay exact."""
        total, width = np.zeros(size), 4
        for update in updates:
            update.add_into(total)
            width = max(width, update.width)
        if max(total.max(initial=0), -total.min(initial=0)) > _WHOLE_IN_FLOAT32:
            width = 8
        values = total.astype(f"<f{width}", copy=False)
        if size > MAX_SIZE or np.count_nonzero(values) * (width + 4) >= values.nbytes:
            return cls("dense", size, values.view(np.uint8), width=width)
        indices = np.flatnonzero(values).astype("<i4")
        data = np.concatenate([values[indices].view(np.uint8), indices.view(np.uint8)])
        return cls("sparse", size, data, width=width)

    @property
    def nbytes(self) -> int:
        return len(self.data)

    @property
    def count(self) -> int:
        """How many elements it moves."""
        if self.kind == "threshold":
            return self.nbytes // 4
        if self.kind == "bitmap":
            return int(np.bitwise_count((self.data | self.data >> 1) & 0x55).sum())
        return int(np.count_nonzero(self._values))

    def __bool__(self) -> bool:
        return self.nbytes > 0

    def add_into(self, target: Floats, scale: float = 1.0) -> None:
        """`target += scale * update`, for a float array of any shape with `size` elements."""
        check_target(target, self.size)
        if not target.flags.c_contiguous:
            self.add_into(packed := np.ascontiguousarray(target), scale)
            target[...] = packed
            return
        flat = np.asarray(target).reshape(-1)
        if self.kind == "threshold":
            codecs.add_threshold(self.data.view("<i4"), float(self.threshold * scale), flat)
        elif self.kind == "bitmap":
            codecs.add_bitmap(self.data.view("<u4"), float(self.threshold * scale), flat)
        else:
            where = self._indices if self.kind == "sparse" else slice(None)
            flat[where] += self._values if scale == 1 else self._values * scale

    def decode(self) -> Floats:
        """The update as a flat array."""
        array: Floats = np.zeros(self.size, f"f{self.width}")
        self.add_into(array)
        return array

    @property
    def form(self) -> list[Any]:
        """The metadata: every field except `data`."""
        return [self.kind, self.size, self.threshold, self.width]

    @classmethod
    def from_form(cls, form: Any, data: NDArray[np.uint8]) -> "Update":
        """Rebuild an update that was received, from its `form` and data."""
        try:
            kind, size, threshold, width = form
            return cls(
                kind, size, np.require(data, requirements=["C", "A", "W"]), float(threshold), width
            )
        except (TypeError, ValueError) as error:
            raise TransportError(f"an update is damaged: {error}") from None

    def to_bytes(self) -> bytes:
        """The length of the form in one byte, the form in msgpack, and the data."""
        form: bytes = msgpack.packb(self.form)
        return b"".join([bytes([len(form)]), form, self.data.data])

    @classmethod
    def from_bytes(cls, message: bytes | memoryview | NDArray[np.uint8]) -> "Update":
        raw = np.frombuffer(message, np.uint8)
        try:
            start = 1 + int(raw[0])
            form = msgpack.unpackb(raw[1:start].tobytes())
        except (IndexError, TypeError, ValueError, msgpack.UnpackException):
            raise TransportError("an update is damaged: its head cannot be read") from None
        return cls.from_form(form, raw[start:].copy())
