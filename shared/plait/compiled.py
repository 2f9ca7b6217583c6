"""Compiles a loop with Numba, and caches the machine code wherever that is possible.

Numba's cache needs a folder that it can write to. It tries `NUMBA_CACHE_DIR`, the package's
`__pycache__` and the user's cache folder. We then try the temporary folder, and failing that each
process compiles for itself. Numba keeps each CPU type's code apart.

Cache files are named after a digest of the source and Numba's version. Numba's own check for
outdated code misses a change to a called loop, and a process killed while it writes the cache.
"""

import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

__all__ = ["compiled"]

Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(loop: Loop, **options: Any) -> Loop:
    """`loop` as machine code that releases the GIL. `options` are those of `numba.njit`."""
    package = Path(loop.__code__.co_filename).parent
    loop.__qualname__ += f"_{_source_digest(package)}"
    jit: Any = functools.partial(numba.njit, loop, nogil=True, **options)
    config: Any = numba.config
    configured = config.CACHE_DIR
    try:
        try:
            cached = jit(cache=True)
        except RuntimeError:  # Numba can write to none of its folders.
            config.CACHE_DIR = str(_private_folder())
            cached = jit(cache=True)
    except (OSError, RuntimeError):
        return cast(Loop, jit())
    finally:
        config.CACHE_DIR = configured
    with suppress(OSError):
        _copy_prebuilt(loop.__qualname__, package / "__pycache__", Path(cached.stats.cache_path))
    return cast(Loop, cached)


def _copy_prebuilt(name: str, prebuilt: Path, cache: Path) -> None:
    """Start an empty cache from the one built into the image, which Numba ignores if read-only."""
    files = f"*.{name}-*.nb[ci]"
    if not any(cache.glob(files)):
        for file in sorted(prebuilt.glob(files), key=lambda file: file.suffix):  # the index last
            # Other processes may share the cache, so a file must appear whole.
            draft = cache / f"{os.urandom(8).hex()}.tmp"
            shutil.copyfile(file, draft).rename(cache / file.name)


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
    sources = (path.read_bytes() for path in sorted(package.glob("[!.]*.py")))
    return hashlib.sha256(b"\0".join([numba.__version__.encode(), *sources])).hexdigest()[:12]
