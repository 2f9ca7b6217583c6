"""Which files a part names, and which of their rows.

Every path is resolved, links included, before it is compared with the data folder, and only
resolved paths are opened.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from plait.errors import DataError
from plait.readers.data_file import DataFile
from plait.readers.limits import MAX_FILES
from plait.spec.part import Part

_NOTES = {".crc", ".html", ".json", ".log", ".md", ".names", ".pdf", ".yaml", ".yml"}


def locate(site: str, name: str) -> str:
    """The start of a message about a file. One that is read outside a job has no site."""
    return f"site {site!r}, {name}" if site else name


def share_range(rows: int, share: int, shares: int) -> range:
    """The rows of one share. Shares are consecutive and differ by one row at most."""
    return range(rows * share // shares, rows * (share + 1) // shares)


def find_files(folder: Path, part: Part) -> list[DataFile]:
    """The file that a part names, or those of its folder or glob in the order of their names."""
    root = Path(os.path.realpath(folder))
    found: dict[Path, None] = {}
    try:
        for path in _expand(root, _matches(root, part.path), set()):
            found[path] = None
            if len(found) > MAX_FILES:
                raise DataError(f"it has more than the limit of {MAX_FILES:,} files")
        if not found:
            raise DataError("no data file is in that folder or matches that pattern")
    except OSError as error:
        raise DataError(f"{locate(part.site, part.path)}: {error.strerror}") from None
    except DataError as error:
        raise DataError(f"{locate(part.site, part.path)}: {error}") from None
    except ValueError:
        raise DataError(f"{locate(part.site, repr(part.path))}: not a valid path") from None
    names = {path: path.relative_to(root).as_posix() for path in found}
    return [DataFile(path, name, locate(part.site, name)) for path, name in names.items()]


def _inside(root: Path, path: Path) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise DataError("the path leads outside the data folder")
    return real


def _matches(root: Path, pattern: str) -> list[Path]:
    literal = _inside(root, root / pattern)
    if literal.exists():
        return [literal]
    if not any(mark in pattern for mark in "*?["):
        raise DataError("no such file in the data folder" if root.is_dir() else "no such file")
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        raise DataError("a pattern must be relative and cannot lead outside the data folder")
    # One step at a time, so that no folder is listed before it is known to be inside.
    paths = [root]
    for step in Path(pattern).parts:
        folders = [path for path in paths if path.is_dir()]
        paths = [
            _inside(root, match)
            for folder in folders
            for match in sorted(folder.glob(step))
            if step[0] in "._" or not any(map(_is_hidden, match.relative_to(folder).parts))
        ]
    return paths


def _expand(root: Path, paths: Iterable[Path], walked: set[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise DataError(f"{path.relative_to(root)} is not a regular file")
        elif path not in walked:
            walked.add(path)
            entries = [_inside(root, entry) for entry in sorted(path.iterdir()) if _is_data(entry)]
            yield from _expand(root, entries, walked)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _is_data(path: Path) -> bool:
    is_note = path.suffix.lower() in _NOTES or path.stem.lower() in ("readme", "license")
    return not (is_note or _is_hidden(path.name))
