"""JSON Lines: an object for each row. The objects may also span lines, or stand in one array."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from plait.errors import DataError
from plait.readers.formats.table import name_columns
from plait.readers.formats.values import BATCH_CELLS, Column, ValueTable
from plait.readers.limits import MAX_COLUMNS, MAX_LINE_BYTES
from plait.readers.names import fold, tidy
from plait.spec.read import ReadOptions

# A comment, or the fence around text that was copied from a page.
_NOTE = r"(?://|#|```)[^\n]*+"
_GAP = re.compile(rf"(?:[\s,\x1e\ufeff]|{_NOTE})*+")
_START = re.compile(rf'(?:[\s\x1e]|{_NOTE})*+(\[\s*)?\{{\s*"([^"\\\n]|\\.)*+"\s*:'.encode())


def looks_like_json(data: bytes) -> bool:
    """Whether text starts with an object that has a key, or with an array of such."""
    return _START.match(data) is not None


def read_jsonl(blocks: Iterable[bytes], options: ReadOptions, where: str) -> ValueTable:
    """Columns are the keys, in the order in which they appear. A nested key is `outer.inner`."""
    columns: dict[str, Column] = {}
    spellings: dict[str, str] = {}
    lines: list[int] = []
    batch: list[dict[str, Any]] = []

    def store_batch() -> None:
        for key in dict.fromkeys(chain(columns, *batch)):
            column = columns.setdefault(key, Column(length=len(lines) - len(batch)))
            column.extend([row.get(key) for row in batch])
        batch.clear()

    for line, row in _objects(blocks, where):
        if not row.keys() <= spellings.keys():
            _add_spellings(spellings, row)
            if len(spellings) > MAX_COLUMNS:
                raise DataError(f"{where}, line {line}: more than {MAX_COLUMNS:,} different keys")
        batch.append({spellings[key]: value for key, value in row.items()})
        if len(batch[-1]) < len(row):
            raise DataError(f"{where}, line {line}: two keys are spellings of the same name")
        lines.append(line)
        if len(batch) * len(spellings) >= BATCH_CELLS:
            store_batch()
    try:
        store_batch()
    except UnicodeError:
        raise DataError(f"{where}: a text holds half of a Unicode character") from None
    # A key whose object is sometimes null would otherwise be a column without values.
    parents = {key.rpartition(".")[0] for key in columns}
    columns = {key: column for key, column in columns.items() if column.types or key not in parents}
    # A row is recognised by its values in the order of their keys, which no other row can change.
    keys, order = list(columns), {key: at for at, key in enumerate(sorted(columns))}
    named = name_columns(keys, options.names, where)
    positions = {name: order[keys[at]] for name, at in named.items()}
    stored = [columns[key] for key in order]
    return ValueTable(stored, positions, lines, options, where, {"format": "jsonl"}, "line")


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


def _objects(blocks: Iterable[bytes], where: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it starts."""
    decode = json.JSONDecoder(object_pairs_hook=_flatten, strict=False).raw_decode
    text, line, is_in_array = "", 1, False
    for block in chain(blocks, [b""]):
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
            yield line, row
        text, line = text[at:], line + text.count("\n", counted, at)
    if is_in_array:
        raise DataError(f"{where}, line {line - 1}: the array is not closed, or cut short")
