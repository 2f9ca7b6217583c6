"""Tables and matrices whose parts stay at their sites."""

from plait.federation.design.build import DesignMatrix
from plait.federation.design.encoding import Encoding
from plait.federation.matrix.matrix import FederatedMatrix, bind
from plait.federation.pooling.histograms import Histogram
from plait.federation.pooling.levels import count_levels, level_name, lookalike_warning
from plait.federation.pooling.moments import Moments
from plait.federation.table import FederatedTable

__all__ = [
    "DesignMatrix",
    "Encoding",
    "FederatedMatrix",
    "FederatedTable",
    "Histogram",
    "Moments",
    "bind",
    "count_levels",
    "level_name",
    "lookalike_warning",
]
