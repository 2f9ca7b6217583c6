"""Additive updates: their compression, and the log that carries them to every consumer."""

from plait.tail.encoder import ThresholdEncoder
from plait.tail.update import NonFiniteError, Update

__all__ = ["NonFiniteError", "ThresholdEncoder", "Update"]
