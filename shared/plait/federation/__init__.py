"""Tables and matrices whose parts stay at their sites."""

from plait.federation.design.build import DesignMatrix
from plait.federation.design.encoding import Encoding
from plait.federation.matrix.matrix import FederatedMatrix, bind
from plait.federation.pooling.moments import Moments
from plait.federation.table import FederatedTable

__all__ = [
    "DesignMatrix",
    "Encoding",
    "FederatedMatrix",
    "FederatedTable",
    "Moments",
    "bind",
]
