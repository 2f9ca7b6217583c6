"""A part as files or records, for models that train on more than columns of numbers."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from plait.errors import DataError, InputError
from plait.federation.harmonise.columns import DerivedColumns
from plait.policy import Policy
from plait.readers import Source
from plait.readers.folder import File, FolderSource, list_files, real_names
from plait.readers.names import tidy
from plait.readers.records import Record, allowed_keys


def as_folder(source: Source) -> FolderSource:
    if not isinstance(source, FolderSource):
        raise InputError(f"{source.where}: files are needed here; set `read: {{format: files}}`")
    return source


def site_files(source: Source, policy: Policy, folder: str, names: Sequence[str]) -> list[File]:
    """The files directly in one of the site's folders that match some of `names`."""
    root = source.folder
    if root is None:  # A table in memory has no site, and so nothing that is out of bounds.
        root, folder = Path("/"), str(Path(folder).absolute())
    if not Path(os.path.realpath(root / folder)).is_relative_to(os.path.realpath(root)):
        raise DataError(f"site {source.site!r}, {folder}: the path leads outside the data folder")
    if not (root / folder).is_dir():
        return []
    found = [
        file
        for path in sorted((root / folder).iterdir())
        if path.is_file() and any(fnmatchcase(path.name, name) for name in names)
        for file in list_files(root, source.site, str(Path(folder, path.name)))
    ]
    if not found:
        raise DataError(f"site {source.site!r}, {folder}: it has no file such as {names[0]}")
    policy.check_files(source.site, real_names(found))
    source.files_read += real_names(found)
    return found


def written_records(
    columns: DerivedColumns, policy: Policy, site: str, names: Sequence[str] | None
) -> Iterator[Record] | None:
    """All of a part's JSON objects, or None if its rows must be made from its columns."""
    part = columns.part
    if not part.stored.holds_json:
        return None
    if names is None:
        if columns.has_derived or part.names != part.stored.names or part.stored.is_renamed:
            return None
        allowed = list(filter(policy.allows_column, part.stored.names))
        part.stored.columns_read.update(dict.fromkeys(allowed))
        objects = part.stored.json_objects(None)
        return (allowed_keys(each, lambda key: policy.allows_column(tidy(key))) for each in objects)
    if any(map(columns.is_derived, names)):
        return None
    for problem in filter(None, map(columns.lack, names)):
        raise DataError(problem)
    real = {name: part.real_columns(columns.own_name(name) or name)[0] for name in names}
    policy.check_columns(site, real.values())
    return part.stored.json_objects(real)
