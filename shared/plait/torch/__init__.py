"""PyTorch over Plait. Importing this registers the `torch.distributed` backend "plait"."""

from plait.torch import rendezvous
from plait.torch.averaging import Strategy
from plait.torch.backend import process_group
from plait.torch.federated import ModelFile, federate, saved_about
from plait.torch.local_state import seeded
from plait.torch.threshold import ThresholdState, threshold_hook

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

rendezvous.register()
