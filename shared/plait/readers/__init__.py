"""Reading one part at one site. `plait.federation.schema.columns` makes the sites agree on it."""

from plait.readers.parts import source_of_part
from plait.readers.single import read_sparse, read_table
from plait.readers.source import FileSource, MemorySource, Source, as_source
from plait.spec.read import ColumnType

__all__ = [
    "ColumnType",
    "FileSource",
    "MemorySource",
    "Source",
    "as_source",
    "read_sparse",
    "read_table",
    "source_of_part",
]
