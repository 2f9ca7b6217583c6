"""The software and the CPU on which a result's last bits depend."""

import platform
from functools import cache
from importlib import import_module
from importlib.metadata import version

from threadpoolctl import ThreadpoolController


@cache
def describe() -> dict[str, str]:
    """Worked out once, in the fork server."""
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    blas = {
        f"{library['internal_api']} {library['version']} {library.get('architecture', '')}".strip()
        for library in thread_pools().select(user_api="blas").info()
    }
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("plait", "numpy", "scipy", "polars")},
        "blas": ", ".join(sorted(blas)),
        "machine": platform.machine(),
        "cpu_features": " ".join(name for name, present in features.items() if present),
    }


@cache
def thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
