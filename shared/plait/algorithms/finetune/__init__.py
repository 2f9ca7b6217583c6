"""Fine-tuning a pretrained model of text or images over several sites."""

from plait.algorithms.finetune.job import finetune

__all__ = ["finetune"]
