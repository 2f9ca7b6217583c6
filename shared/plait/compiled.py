"""Compiles a loop with Numba, and keeps the machine code wherever that is possible.

Numba tries `NUMBA_CACHE_DIR`, the package's folder and the user's cache folder, and raises if it
can write to none, as in a container with a read-only root. The temporary folder comes next, and
failing that each process compiles for itself.

Numba records a loop as cached before it writes the code, so a process that is killed in between
would leave an earlier release's code in use. The files are therefore named after their source.
"""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Loop = TypeVar("Loop", bound=Callable[..., Any])


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"plait-numba-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    # A cache is code, so nobody else may be able to write to it.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


@functools.cache
def _source_digest(package: Path) -> str:
    """It covers the whole package, since a loop's code takes in the loops that it calls."""
    sources = (path.read_bytes() for path in sorted(package.glob("[!.]*.py")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


def compiled(loop: Loop, **options: Any) -> Loop:
    """`loop` as machine code that releases the GIL. `options` are those of `numba.njit`."""
    loop.__qualname__ += f"_{_source_digest(Path(loop.__code__.co_filename).parent)}"
    jit: Any = functools.partial(numba.njit, nogil=True, **options)
    config: Any = numba.config
    with contextlib.suppress(RuntimeError):
        return cast(Loop, jit(loop, cache=True))
    configured = config.CACHE_DIR
    try:
        config.CACHE_DIR = str(_private_folder())
        return cast(Loop, jit(loop, cache=True))
    except (OSError, RuntimeError):
        return cast(Loop, jit(loop))
    finally:
        config.CACHE_DIR = configured
