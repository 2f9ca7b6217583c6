"""Generalised linear models, with the estimates and standard errors of the pooled table."""

from plait.algorithms.glm.families import FAMILIES, LINKS
from plait.algorithms.glm.job import glm
from plait.algorithms.glm.params import GlmParams

__all__ = ["FAMILIES", "LINKS", "GlmParams", "glm"]
