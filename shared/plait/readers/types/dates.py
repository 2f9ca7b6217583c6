"""Dates and times, from the many ways they are written to one spelling.

That spelling is `2024-01-31`, followed by ` 08:30:00` unless the time is midnight. A time with a
zone is given in UTC. Dates in this spelling are equal, and sort, exactly as their text does.

Sites may write dates differently, so each file's format is detected by itself. Nothing is guessed:
`01/02/2024` is read only if the file's other dates, or `date_format`, show which is the day.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

ZONE_WARNING = "has times with a zone, which are read in UTC"
CENTURY_WARNING = "has two-digit years, which are read as 1969 to 2068"

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name.replace("september", "sept"))
}
_MONTH = "(?P<month>" + "|".join(_MONTHS) + r")\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_FLAGS = re.IGNORECASE | re.ASCII
_DATE_PATTERNS = [
    re.compile(_WEEKDAY + pattern, _FLAGS)
    for pattern in (
        r"(?P<year>\d{4})[-/. 年] ?(?P<month>\d\d?)[-/. 月] ?(?P<day>\d\d?)[.日]?",
        rf"(?P<first>\d\d?)(?P<mark>[-/. ]) ?(?P<second>\d\d?)(?P=mark) ?{_YEAR}",
        rf"{_DAY}[-/. ]*{_MONTH}[-/, ]*{_YEAR}",
        rf"{_MONTH}[-/ ]*{_DAY}[-/, ]+{_YEAR}",
        rf"(?P<year>\d{{4}})[-/. ]*{_MONTH}[-/ ]*{_DAY}",
    )
]
_TIME = re.compile(
    r"(?:T|,? +|(?<=\d{4}):)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?P<half>[ap]m)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$",
    _FLAGS,
)
_VERSION_NUMBER = re.compile(r"(\d\.\d\d?|\d\d\.\d)\.\d\d")
_MAX_LENGTH = 80
_NOT_A_DATE = (
    "not a date; mend it, list it under `missing`, or set `date_format`, such as '%Y%m%d' "
    "(a spreadsheet's serial numbers must be saved as dates)"
)

Order = Literal["day first", "month first"]


class DateError(ValueError):
    """A cell that cannot be read. The message never quotes it."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


@dataclass
class Dates:
    """Cells in the one spelling, and what the user should know about how they were read."""

    spellings: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)


def is_date(cell: str, format: str | None = None) -> bool:
    """Whether a cell has the shape of a date, even of one that is ambiguous or impossible."""
    if format and _parse_with_format(cell, format):
        return True
    return _split(cell)[0] is not None and not _VERSION_NUMBER.fullmatch(cell)


def read_dates(
    cells: Sequence[str], format: str | None = None, *, keep_words: bool = False
) -> Dates:
    """Read one file's distinct cells, which are in the order of their first rows.

    Dates that start with the year are read whatever `format` says. With `keep_words`, a cell
    without a digit, such as `pending`, stays as it is.
    """
    parts = [_split(cell) for cell in cells]
    orders = {} if format else _find_orders([date for date, _ in parts])
    dates = Dates()
    for position, (cell, (date, time)) in enumerate(zip(cells, parts, strict=True)):
        if keep_words and not re.search(r"\d", cell):
            dates.spellings.append(cell)
            continue
        try:
            if format and (whole := _parse_with_format(cell, format)):
                moment, time = whole, None
            elif format and time and (day := _parse_with_format(cell[: time.start()], format)):
                moment = day
            elif format and not (date and date.re is _DATE_PATTERNS[0]):
                raise DateError(position, f"not a date of the `date_format` {format!r}")
            else:
                moment = _day(position, date, orders)
            dates.spellings.append(_spell(moment, time))
        except DateError:
            raise
        except (ValueError, OverflowError):
            raise DateError(position, _NOT_A_DATE) from None
        if moment.utcoffset() or (time and _offset(time)):
            dates.warnings.add(ZONE_WARNING)
        if format and "%y" in format and not (date and len(date["year"]) == 4):
            dates.warnings.add(CENTURY_WARNING)
    return dates


def _split(cell: str) -> tuple[re.Match[str] | None, re.Match[str] | None]:
    """The date and the time of day in a cell."""
    if len(cell) > _MAX_LENGTH:
        return None, None
    time = _TIME.search(cell) if ":" in cell else None
    day = cell[: time.start()] if time else cell
    return next(filter(None, (pattern.fullmatch(day) for pattern in _DATE_PATTERNS)), None), time


def _parse_with_format(cell: str, format: str) -> datetime | None:
    try:
        moment = datetime.strptime(cell, format)
    except ValueError:
        return None
    # With nothing between the fields, a short cell such as 2024111 has several readings.
    return None if cell.isdigit() and moment.strftime(format) != cell else moment


def _find_orders(dates: Sequence[re.Match[str] | None]) -> dict[str, Order]:
    """For each separator, the order of day and month that a number above 12 shows."""
    orders: dict[str, Order] = {}
    has_year_first = any(date and date.re is _DATE_PATTERNS[0] for date in dates)
    for position, date in enumerate(dates):
        if not date or date.re is not _DATE_PATTERNS[1]:
            continue
        if has_year_first:
            # A spreadsheet that took the day for the month rewrites just the dates that it can.
            reason = "a date that does not start with the year, as others in this file do"
            raise DateError(position, f"{reason}; rewrite it, or set `date_format`")
        first, second = int(date["first"]), int(date["second"])
        if min(first, second) <= 12 < max(first, second) <= 31 and len(date["year"]) == 4:
            order: Order = "day first" if first > 12 else "month first"
            if (earlier := orders.setdefault(date["mark"], order)) != order:
                reason = f"a date with the {order}, below one with the {earlier}"
                raise DateError(position, f"{reason}; write all of the file's dates one way")
    return orders


def _day(position: int, date: re.Match[str] | None, orders: dict[str, Order]) -> datetime:
    if date is None:
        raise DateError(position, _NOT_A_DATE)
    if len(date["year"]) == 2:
        raise DateError(
            position,
            "a date with a two-digit year; save it with four digits, or set `date_format`, "
            "such as '%d/%m/%y' or '%d-%b-%y'",
        )
    if date.re is not _DATE_PATTERNS[1]:
        month = _MONTHS.get(date["month"].lower()) or int(date["month"])
        return datetime(int(date["year"]), month, int(date["day"]))
    day, month, mark = int(date["first"]), int(date["second"]), date["mark"]
    if orders.get(mark) == "month first":
        day, month = month, day
    moment = datetime(int(date["year"]), month, day)
    if mark not in orders and day != month:
        raise DateError(
            position,
            "no date in this file shows whether the day or the month comes first; "
            f"set `date_format` to '%d{mark}%m{mark}%Y' or '%m{mark}%d{mark}%Y'",
        )
    return moment


def _offset(time: re.Match[str]) -> timedelta:
    offset = timedelta(hours=int(time["hours"] or 0), minutes=int(time["minutes"] or 0))
    return -offset if time["sign"] == "-" else offset


def _spell(moment: datetime, time: re.Match[str] | None) -> str:
    fraction = f"{moment.microsecond:06}"
    if time:
        hour, fraction = int(time["hour"]), time["fraction"] or ""
        if time["half"] and hour <= 12:
            hour = hour % 12 + 12 * (time["half"].lower() == "pm")
        minute, second = int(time["minute"]), int(time["second"] or 0)
        moment = moment.replace(hour=hour, minute=minute, second=second) - _offset(time)
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    spelling = moment.isoformat(" ", "seconds")
    if fraction := fraction.rstrip("0"):
        return f"{spelling}.{fraction}"
    return spelling.removesuffix(" 00:00:00")
