"""PyTorch over Plait. Importing this registers the `torch.distributed` backend "plait"."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from plait.torch import rendezvous
from plait.torch.backend import process_group
from plait.torch.threshold import ThresholdState, threshold_hook

if TYPE_CHECKING:
    from plait.torch.averaging import Strategy
    from plait.torch.federated import ModelFile, federate, saved_about
    from plait.torch.local_state import seeded

# These load on first use. They bring the readers along, which a script does not need.
_HOMES = {
    "ModelFile": "federated",
    "Strategy": "averaging",
    "federate": "federated",
    "saved_about": "federated",
    "seeded": "local_state",
}

__all__ = [
    "ModelFile",
    "Strategy",
    "ThresholdState",
    "federate",
    "process_group",
    "saved_about",
    "seeded",
    "threshold_hook",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plait.torch' has no attribute {name!r}")
    return getattr(import_module(f"plait.torch.{_HOMES[name]}"), name)


rendezvous.register()
