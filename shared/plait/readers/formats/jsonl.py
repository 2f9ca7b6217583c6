"""JSON Lines: an object for each row. The objects may also span lines, or stand in one array."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import polars as pl

from plait.errors import DataError
from plait.readers.formats.table import name_columns
from plait.readers.formats.text import TextFile
from plait.readers.formats.values import BATCH_CELLS, Column, ValueTable
from plait.readers.limits import MAX_COLUMNS, MAX_LINE_BYTES
from plait.readers.names import fold, tidy
from plait.readers.types.cells import Notation
from plait.spec.read import ReadOptions

_BATCH_CHARACTERS = 8 << 20
_LONG_TEXT_BYTES = 100
# A comment, or the fence around text that was copied from a page.
_NOTE = r"(?://|#|```)[^\n]*+"
_GAP = re.compile(rf"(?:[\s,\x1e\ufeff]|{_NOTE})*+")
_START = re.compile(rf'(?:[\s\x1e]|{_NOTE})*+(\[\s*)?\{{\s*"([^"\\\n]|\\.)*+"\s*:'.encode())


def looks_like_json(data: bytes) -> bool:
    """Whether text starts with an object that has a key, or with an array of such."""
    return _START.match(data) is not None


class JsonTable(ValueTable):
    """Columns are the keys, in the order in which they appear. A nested key is `outer.inner`.

    A column of long texts is not kept in memory. Each use reads it from the file again.
    """

    def __init__(self, text: TextFile, options: ReadOptions, where: str) -> None:
        self._text, self.where = text, where
        self._spellings: dict[str, str] = {}
        self._long: dict[int, str] = {}
        """The key of each column of long texts, by the column's `id`."""
        columns: dict[str, Column] = {}
        lines: list[int] = []
        for batch in self._batches(lines):
            for key in dict.fromkeys(chain(columns, *batch)):
                column = columns.setdefault(key, Column(length=len(lines) - len(batch)))
                self._extend(column, [row.get(key) for row in batch])
                if column.text is not None and (id(column) in self._long or _is_long(column.text)):
                    self._long[id(column)], column.text = key, None
        # A key whose object is sometimes null would otherwise be a column without values.
        parents = {key.rpartition(".")[0] for key in columns}
        columns = {key: each for key, each in columns.items() if each.types or key not in parents}
        # A row is recognised by its values in the order of their keys, which no other row changes.
        keys, order = list(columns), {key: at for at, key in enumerate(sorted(columns))}
        self._keys = {
            name: keys[at] for name, at in name_columns(keys, options.names, where).items()
        }
        positions = {name: order[key] for name, key in self._keys.items()}
        stored = [columns[key] for key in order]
        super().__init__(stored, positions, lines, options, where, {"format": "jsonl"}, "line")

    def objects(self) -> Iterator[dict[str, Any]]:
        """The rows in use, nested as they were written."""
        for _, _, written in self._rows_in_use():
            yield json.loads(written, strict=False)

    def values(self, names: Sequence[str]) -> Iterator[list[Any]]:
        """Some columns' values in each row in use, lists included."""
        for _, row, _ in self._rows_in_use():
            spelled = {self._spellings[key]: value for key, value in row.items()}
            yield [spelled.get(self._keys[name]) for name in names]

    def _rows_in_use(self) -> Iterator[tuple[int, dict[str, Any], str]]:
        with self.reading():
            yield from islice(_objects(self._text, self.where), self.rows.start, self.rows.stop)

    def _cells(self, column: Column, notation: Notation) -> pl.Series:
        if (key := self._long.get(id(column))) is not None:
            column = Column()
            with self.reading():
                for batch in self._batches([]):
                    self._extend(column, [row.get(key) for row in batch])
        return super()._cells(column, notation)

    def _extend(self, column: Column, values: list[Any]) -> None:
        try:
            column.extend(values)
        except UnicodeError:
            raise DataError(f"{self.where}: a text holds half of a Unicode character") from None

    def _batches(self, lines: list[int]) -> Iterator[list[dict[str, Any]]]:
        """Runs of rows, with one spelling for each key. Each row's line is added to `lines`."""
        spellings, where = self._spellings, self.where
        batch: list[dict[str, Any]] = []
        characters = 0
        for line, row, written in _objects(self._text, where):
            if not row.keys() <= spellings.keys():
                _add_spellings(spellings, row)
                if len(spellings) > MAX_COLUMNS:
                    raise DataError(
                        f"{where}, line {line}: more than {MAX_COLUMNS:,} different keys"
                    )
            batch.append({spellings[key]: value for key, value in row.items()})
            if len(batch[-1]) < len(row):
                raise DataError(f"{where}, line {line}: two keys are spellings of the same name")
            lines.append(line)
            characters += len(written)
            if len(batch) * len(spellings) >= BATCH_CELLS or characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch


def _is_long(text: pl.Series) -> bool:
    """Whether the latest texts are prose, which tells nothing of how the file writes numbers."""
    lengths = text.tail(1000).str.len_bytes()
    return bool(lengths.sum() > _LONG_TEXT_BYTES * len(lengths))


def _add_spellings(spellings: dict[str, str], row: dict[str, Any]) -> None:
    """`Age` in one row and `age` in another are one column, unless some row has both."""
    known = {fold(name): name for name in spellings.values()}
    folded = [fold(key) for key in row]
    for key in row.keys() - spellings.keys():
        spellings[key] = known.get(fold(key), tidy(key)) if folded.count(fold(key)) == 1 else key


class _RepeatedKeyError(ValueError):
    pass


def _flatten(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if any(type(value) is dict for _, value in pairs):
        nested, pairs = pairs, []
        for key, value in nested:
            if type(value) is dict:
                pairs += [(f"{key}.{inner}", cell) for inner, cell in value.items()]
            else:
                pairs.append((key, value))
    if len(row := dict(pairs)) < len(pairs):
        raise _RepeatedKeyError
    return row


def _objects(file: TextFile, where: str) -> Iterator[tuple[int, dict[str, Any], str]]:
    """Each object, with the line on which it starts and its text."""
    decode = json.JSONDecoder(object_pairs_hook=_flatten, strict=False).raw_decode
    text, line, is_in_array = "", 1, False
    for block in chain((block for _, block in file.blocks()), [b""]):
        text, at, counted = text + block.decode(), 0, 0
        while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if text[at] == "[]"[is_in_array]:
                at, is_in_array = at + 1, not is_in_array
                continue
            try:
                row, at = decode(text, at)
            except _RepeatedKeyError:
                raise DataError(f"{where}, line {line}: an object has the same key twice") from None
            except (ValueError, RecursionError):
                if block and len(text) - at < MAX_LINE_BYTES:
                    break  # The object may go on in the next block.
                row = None
            if type(row) is not dict:
                fault = "not a JSON object, or cut short"
                if re.search(r",\s*[]}]", text[at:].partition("\n")[0]):
                    fault += "; JSON allows no comma before a closing bracket"
                raise DataError(f"{where}, line {line}: {fault}")
            yield line, row, text[counted:at]
        text, line = text[at:], line + text.count("\n", counted, at)
    if is_in_array:
        raise DataError(f"{where}, line {line - 1}: the array is not closed, or cut short")
