"""Tables and matrices whose parts stay at their sites."""

from plait.federation.design.build import DesignMatrix, Subgroup
from plait.federation.design.clusters import Clusters
from plait.federation.design.encoding import Coded, Encoding
from plait.federation.design.features import Feature, FeatureReader
from plait.federation.matrix.matrix import FederatedMatrix, bind
from plait.federation.pooling.histograms import Histogram
from plait.federation.pooling.levels import count_levels, level_name, lookalike_warning
from plait.federation.pooling.moments import Moments
from plait.federation.pooling.people import People
from plait.federation.table import FederatedTable
from plait.readers.folder import File
from plait.readers.limits import MAX_COLUMNS, MAX_LEVELS
from plait.readers.records import Records
from plait.spec.maps import FederationMap

__all__ = [
    "MAX_COLUMNS",
    "MAX_LEVELS",
    "Clusters",
    "Coded",
    "DesignMatrix",
    "Encoding",
    "Feature",
    "FeatureReader",
    "FederatedMatrix",
    "FederatedTable",
    "FederationMap",
    "File",
    "Histogram",
    "Moments",
    "People",
    "Records",
    "Subgroup",
    "bind",
    "count_levels",
    "level_name",
    "lookalike_warning",
]
