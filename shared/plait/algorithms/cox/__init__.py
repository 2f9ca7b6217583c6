"""Cox's proportional hazards model, with the estimates and standard errors of the pooled table."""

from plait.algorithms.cox.job import cox
from plait.algorithms.cox.params import CoxParams

__all__ = ["CoxParams", "cox"]
