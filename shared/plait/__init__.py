"""Train models on data spread over machines or institutions, and get the pooled answer.

Exports load on first use, so `import plait` costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait import secure as secure
    from plait import testing as testing
    from plait.api.client import Client as Client
    from plait.collective import Group as Group
    from plait.collective import join as join
    from plait.errors import PlaitError as PlaitError
    from plait.federation import FederatedMatrix as FederatedMatrix
    from plait.parameters import ParameterMatrix as ParameterMatrix
    from plait.tail import Tail as Tail
    from plait.tail import ThresholdEncoder as ThresholdEncoder
    from plait.task import Task as Task
    from plait.task import algorithm as algorithm

_HOMES = {
    "Client": "plait.api.client",
    "Group": "plait.collective",
    "FederatedMatrix": "plait.federation",
    "ParameterMatrix": "plait.parameters",
    "PlaitError": "plait.errors",
    "Tail": "plait.tail",
    "Task": "plait.task",
    "ThresholdEncoder": "plait.tail",
    "algorithm": "plait.task",
    "join": "plait.collective",
}
_SUBMODULES = ("errors", "predict", "secure", "testing")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"plait.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("plait")
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
