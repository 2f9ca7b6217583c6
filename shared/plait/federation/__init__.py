"""Tables and matrices whose parts stay at their sites."""

from plait.federation.blocks import strips
from plait.federation.design import DesignMatrix
from plait.federation.encoding import Encoding
from plait.federation.expression import parse_expression
from plait.federation.formula import parse_formula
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
    "parse_expression",
    "parse_formula",
    "strips",
]
