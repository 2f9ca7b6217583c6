"""Tables and matrices whose parts stay at their sites."""

from plait.federation.design import DesignMatrix
from plait.federation.encoding import Encoding
from plait.federation.matrix import FederatedMatrix, bind
from plait.federation.moments import Moments
from plait.federation.table import FederatedTable

__all__ = [
    "DesignMatrix",
    "Encoding",
    "FederatedMatrix",
    "FederatedTable",
    "Moments",
    "bind",
]
