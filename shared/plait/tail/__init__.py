"""Additive updates: their compression, and the log that carries them to every consumer."""

from plait.tail.consumer import MissedUpdatesError
from plait.tail.encoder import ThresholdEncoder
from plait.tail.status import DeadTailError
from plait.tail.tail import Tail, TailStats
from plait.tail.update import NonFiniteError, Update

__all__ = [
    "DeadTailError",
    "MissedUpdatesError",
    "NonFiniteError",
    "Tail",
    "TailStats",
    "ThresholdEncoder",
    "Update",
]
