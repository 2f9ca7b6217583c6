"""The files of Stata, SPSS and SAS, with their value labels, missing codes and dates."""

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import polars as pl

from plait.errors import DataError
from plait.readers.formats.extras import import_library
from plait.readers.formats.table import Table, join_cells, name_columns
from plait.readers.formats.text import keeps_ascii
from plait.readers.names import fold
from plait.readers.paths import companions
from plait.readers.types.cells import Notation, as_level, as_text
from plait.spec.read import ReadOptions

Program = Literal["stata", "spss", "sas"]

_TITLES = {"stata": "Stata", "spss": "SPSS", "sas": "SAS"}
_TRANSPORT_RECORD_BYTES = 80
_DAY = 86_400
_EPOCHS = {
    "stata": datetime(1960, 1, 1, tzinfo=UTC),
    "spss": datetime(1582, 10, 14, tzinfo=UTC),
    "sas": datetime(1960, 1, 1, tzinfo=UTC),
}
# The display formats of dates, and the seconds in the unit that such a column counts.
_DATE_FORMATS: dict[str, dict[str, float]] = {
    "stata": {r"%-?t?d.*": _DAY, r"%-?t(?-i:c).*": 0.001},
    "spss": {r"([AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR)[\d.]*": 1},
    "sas": {
        r"(DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM[A-Z]*|EURDFDT|([BE]|IS)8601D[NTXZ])[\d.]*": 1,
        r"(DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|WEEKDAT[EX]|WORDDAT[EX]"
        r"|JULIAN|NLDATE[A-Z]*|EURDF(DD|DE|MY|WDX|WKX)|([BE]|IS)8601DA)[\d.]*": _DAY,
    },
}
# Stata also counts weeks, months, quarters and half years.
_PERIODS_PER_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}


class LabelledTable(Table):
    """A column with value labels reads as those labels, unless `types` makes it a number."""

    def __init__(self, path: Path, options: ReadOptions, where: str, program: Program) -> None:
        self._frame, about, self._labels = _load(path, options.encoding, where, program)
        stored = self._frame.columns
        self._stored = {
            n: stored[at] for n, at in name_columns(stored, options.names, where).items()
        }
        super().__init__(where, list(self._stored), len(self._frame), {"format": program})
        self._program, self._formats = program, about.original_variable_types
        singles = [name for name, type in about.readstat_variable_types.items() if type == "float"]
        self._frame = self._frame.cast(dict.fromkeys(singles, pl.Float32))
        missing = options.missing if isinstance(options.missing, dict) else {"*": options.missing}
        self._missing = {fold(name): markers or [] for name, markers in missing.items()}
        types = {fold(name): type for name, type in (options.types or {}).items()}
        self._labelled: dict[str, bool] = {}
        """For each column in which a value has a label, whether all values have one."""
        for name, own in self._stored.items():
            if own in self._labels and types.get(fold(name)) not in ("number", "boolean"):
                has_label = self._codes(name).drop_nulls().is_in(list(self._label_of_code(name)))
                if has_label.any():
                    self._labelled[name] = has_label.all()

    def is_numeric(self, name: str) -> bool:
        is_plain = name not in self._labelled and self._dates(name, pl.Series([0.0])) is None
        return is_plain and self._frame.schema[self._stored[name]].is_numeric()

    def stores_text(self, name: str) -> bool:
        # Labels on a few of a column's numbers are judged as words among numbers are.
        return self._labelled.get(name, True) or self._frame.schema[self._stored[name]] == pl.String

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        return [self._column(name)[self.rows.start : self.rows.stop] for name in names]

    def row_texts(self) -> Iterator[pl.Series]:
        yield join_cells(self._frame[self.rows.start : self.rows.stop], len(self.rows))

    def _column(self, name: str) -> pl.Series:
        if name in self._labelled:
            return self._codes(name).replace(self._label_of_code(name))
        column = self._frame[self._stored[name]]
        if column.dtype == pl.String:
            return column
        try:
            dates = self._dates(name, column.cast(pl.Float64))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
            raise DataError(f"{self.where}, column {name!r}: a date is out of range") from None
        if dates is None:
            return column
        return dates.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")

    def _codes(self, name: str) -> pl.Series:
        """A column's codes as text, without those that the option `missing` lists."""
        markers = frozenset([*self._missing.get("*", []), *self._missing.get(fold(name), [])])
        column = self._frame[self._stored[name]]
        return as_text(column, markers, None if column.dtype == pl.String else Notation())

    def _label_of_code(self, name: str) -> dict[str, str]:
        own = self._stored[name]
        is_text = self._frame.schema[own] == pl.String
        labels = {c: text for c, text in self._labels[own].items() if isinstance(c, str) == is_text}
        dtype = pl.Float32 if self._frame.schema[own] == pl.Float32 else pl.Float64
        codes = pl.Series(list(labels), dtype=pl.String if is_text else dtype, strict=False)
        spelled = zip(as_text(codes, frozenset()), labels.values(), strict=True)
        return {code: label for code, label in spelled if code and as_level(label)}

    def _dates(self, name: str, counts: pl.Series) -> pl.Series | None:
        """The times that a column's numbers stand for, if its display format is one of dates."""
        format = self._formats.get(self._stored[name]) or ""
        for pattern, unit in _DATE_FORMATS[self._program].items():
            if re.fullmatch(pattern, format, re.IGNORECASE):
                seconds = (counts.floor() if unit == _DAY else counts) * unit
                milliseconds = ((seconds + _EPOCHS[self._program].timestamp()) * 1000).round()
                return milliseconds.fill_nan(None).cast(pl.Int64).cast(pl.Datetime("ms"))
        if period := re.match(r"%-?t([wmqh])", format):
            per_year = _PERIODS_PER_YEAR[period[1]]
            year, within = 1960 + counts // per_year, (counts % per_year).cast(pl.Int64)
            if period[1] == "w":
                start = pl.datetime(pl.lit(year), 1, 1) + pl.duration(weeks=pl.lit(within))
            else:
                start = pl.datetime(pl.lit(year), pl.lit(within * (12 // per_year) + 1), 1)
            return pl.select(start).to_series()
        return None


def _without_width(format: str) -> str:
    return format.rstrip("0123456789.").upper()


def _load(
    path: Path, encoding: str | None, where: str, program: Program
) -> tuple[pl.DataFrame, Any, Mapping[str, Mapping[Any, str]]]:
    """A file's codes, metadata and each column's labels. A declared missing code is null."""
    library = import_library("pyreadstat", where)
    with path.open("rb") as file:
        is_transport = file.read(13) == b"HEADER RECORD"
    read = {"stata": library.read_dta, "spss": library.read_sav, "sas": library.read_sas7bdat}[
        program
    ]
    read = library.read_xport if program == "sas" and is_transport else read
    damaged = DataError(
        f"{where}: not a readable {_TITLES[program]} file, or cut short; "
        "if only its text is at fault, set `encoding`"
    )
    if is_transport and path.stat().st_size % _TRANSPORT_RECORD_BYTES:
        raise damaged  # Such a file does not say how many rows it has.
    # Under an encoding that changes plain letters, a column could take another name.
    given = {
        "encoding": codecs.lookup(encoding).name if encoding and keeps_ascii(encoding) else None
    }
    given["output_format"] = "polars"
    try:
        if (
            encoding
            and read(path, metadataonly=True, output_format="dict")[1].file_encoding == "UTF-8"
        ):
            given["encoding"] = None
        frame, about = read(path, disable_datetime_conversion=True, **given)
        labels = dict(about.variable_value_labels)
        for catalog in companions(path) if program == "sas" else []:
            stored = library.read_sas7bcat(catalog, **given)[1].value_labels
            formats = {_without_width(format): found for format, found in stored.items()}
            for name, format in about.original_variable_types.items():
                if found := formats.get(_without_width(format or "")):
                    labels[name] = found
    except (library.ReadstatError, library.PyreadstatError, ValueError, pl.exceptions.PolarsError):
        raise damaged from None
    if about.number_rows not in (None, len(frame)) and about.number_rows > 0:
        raise damaged
    return frame.cast({pl.Null: pl.Float64}), about, labels
