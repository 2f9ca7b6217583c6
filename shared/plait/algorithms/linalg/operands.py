"""Reads an uploaded operand. Its first bytes give its format, and no format can hold code."""

import io
import json
import warnings
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
from scipy import sparse

from plait.errors import InputError


def read_operand(source: IO[bytes], name: str) -> Any:
    """A vector or matrix of finite doubles. A sparse one stays sparse."""
    try:
        operand = _parse(source)
        is_numeric = operand.dtype.kind in "biuf" and operand.ndim in (1, 2)
    except (ValueError, KeyError, EOFError, OSError, BadZipFile, RecursionError) as error:
        raise InputError(
            f"the file {name!r} is not a .npy, a sparse .npz, or CSV or JSON that holds only "
            f"numbers: {error}"
        ) from None
    if not is_numeric:
        raise InputError(f"the file {name!r} must hold a vector or a matrix of numbers")
    operand = operand.astype(np.float64, copy=False)
    if not np.isfinite(operand if isinstance(operand, np.ndarray) else operand.data).all():
        raise InputError(f"the file {name!r} holds a number that is missing or infinite")
    return operand


def _parse(source: IO[bytes]) -> Any:
    head = source.read(4096)
    source.seek(0)
    if head.startswith(b"\x93NUMPY"):
        return np.load(source, allow_pickle=False)
    if head.startswith(b"PK"):
        matrix = sparse.csr_array(sparse.load_npz(source))
        matrix.check_format()
        return matrix
    text = source.read().decode("utf-8-sig").strip()
    if text.startswith("["):
        return np.array(json.loads(text))
    separator = next((sign for sign in ";," if sign.encode() in head), None)
    with warnings.catch_warnings(action="ignore"):  # an empty file is refused for its shape
        return np.loadtxt(io.StringIO(text), delimiter=separator, ndmin=1)
