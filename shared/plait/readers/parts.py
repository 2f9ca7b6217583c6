"""From a part of a job to its data, in the site's folder or in one of its databases."""

from collections.abc import Mapping
from pathlib import Path

from plait.readers.database import DatabaseSource
from plait.readers.source import FileSource, Source
from plait.spec.part import Axis, Part
from plait.spec.sources import Query


def source_of_part(
    part: Part, data_folder: Path, queries: Mapping[str, Query] | None = None, axis: Axis = "rows"
) -> Source:
    """The source that a worker reads for a part, given its site's settings."""
    if part.source is None:
        return FileSource.of(data_folder, part)
    source = DatabaseSource(queries or {}, part, axis)
    source.folder = data_folder
    return source
