"""PyTorch over Plait. Importing this registers the `torch.distributed` backend "plait"."""

from plait.torch import rendezvous
from plait.torch.backend import process_group
from plait.torch.threshold import ThresholdState, threshold_hook

__all__ = ["ThresholdState", "process_group", "threshold_hook"]

rendezvous.register()
