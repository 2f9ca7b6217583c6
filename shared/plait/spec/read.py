"""How a file is to be read. Whatever is left out is detected."""

import re
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from pydantic import ConfigDict, Field, field_validator

from plait.spec.strict import StrictModel, suggest

Format = Literal[
    "csv",
    "parquet",
    "npy",
    "libsvm",
    "edges",
    "excel",
    "stata",
    "spss",
    "sas",
    "sqlite",
    "jsonl",
    "files",
]
ColumnType = Literal["number", "boolean", "text", "date"]

_TYPE_SPELLINGS = {
    **{name: name for name in get_args(ColumnType)},
    **dict.fromkeys(["numeric", "float", "float64", "double", "int", "int64", "integer"], "number"),
    **dict.fromkeys(["string", "str", "category", "categorical", "factor"], "text"),
    "bool": "boolean",
    **dict.fromkeys(["datetime", "timestamp"], "date"),
}
_SEPARATOR_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}


class ReadOptions(StrictModel):
    """The `read` section of a dataset or a part."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    format: Format | None = None
    header: bool | None = None
    names: list[str] | None = None
    missing: list[str] | dict[str, list[str]] | None = None
    separator: str | None = None
    quote: Literal['"', "'", "none"] | None = None
    decimal: Literal[".", ","] | None = None
    comments: bool | None = None
    encoding: str | None = Field(default=None, max_length=100)
    skip_rows: int | None = Field(default=None, ge=0)
    skip_footer: int | None = Field(default=None, ge=0)
    types: dict[str, ColumnType] | None = None
    date_format: str | dict[str, str] | None = None
    sheet: str | None = Field(default=None, max_length=200)
    table: str | None = Field(default=None, max_length=200)
    folder_columns: bool | None = None

    def over(self, base: "ReadOptions") -> "ReadOptions":
        """These options, with those of `base` as defaults."""
        return base.model_copy(update=self.model_dump(exclude_none=True))

    @field_validator("names")
    @classmethod
    def _check_names(cls, names: list[str] | None) -> list[str] | None:
        if names is not None and not (names and all(map(str.strip, names))):
            raise ValueError("give a name for every column")
        if names is not None and len(set(names)) < len(names):
            raise ValueError("a name is given twice")
        return names

    @field_validator("missing", mode="before")
    @classmethod
    def _list_single_markers(cls, given: Any) -> Any:
        def listed(markers: Any) -> Any:
            return [markers] if isinstance(markers, str | int | float) else markers

        if isinstance(given, dict):
            return {column: listed(markers) for column, markers in given.items()}
        return listed(given)

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        if separator is None:
            return None
        separator = _SEPARATOR_SPELLINGS.get(separator, separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            raise ValueError("must be one ASCII character other than a quote, `tab` or `space`")
        return separator

    @field_validator("quote", mode="before")
    @classmethod
    def _spell_quote(cls, quote: Any) -> Any:
        return "none" if quote is False or quote == "" else quote

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if encoding is not None:
            try:
                "a".encode(encoding)
            except (LookupError, ValueError):
                raise ValueError(f"unknown encoding {encoding!r}; try utf-8 or latin-1") from None
        return encoding

    @field_validator("date_format")
    @classmethod
    def _check_date_format(cls, given: str | dict[str, str] | None) -> str | dict[str, str] | None:
        sample = datetime(2024, 11, 23, tzinfo=UTC)
        formats = {given} if isinstance(given, str) else set((given or {}).values())
        if len(formats) > 50:  # Checking each one compiles a regular expression.
            raise ValueError("give at most 50 different formats")
        for format in formats:
            try:
                is_whole = len(format) <= 100 and not re.search(r"%\d", format)
                is_whole = is_whole and (
                    datetime.strptime(sample.strftime(format), format).date() == sample.date()
                )
            except (ValueError, re.error):
                is_whole = False
            if not is_whole:
                raise ValueError("a format must give the day, month and year, as '%d/%m/%Y' does")
        return given

    @field_validator("types", mode="before")
    @classmethod
    def _normalize_types(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in map(str, given.values()):
            if name.lower() not in _TYPE_SPELLINGS:
                raise ValueError(f"unknown type {name!r}; {suggest(name, get_args(ColumnType))}")
        return {column: _TYPE_SPELLINGS[name.lower()] for column, name in given.items()}
