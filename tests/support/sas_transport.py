"""Writes a SAS transport file (version 5) from its published layout, without ReadStat."""

import math
import struct

import pandas as pd

_STAMP = "01JAN24:00:00:00"


def _header(name, numbers="0" * 30):
    return f"HEADER RECORD*******{name:8}HEADER RECORD!!!!!!!{numbers}  ".encode()


def _padded(content):
    return content + b" " * (-len(content) % 80)


def _ibm(number):
    """A sign, a power of 16 and 56 bits of fraction."""
    if math.isnan(number):
        return b"." + bytes(7)
    if number == 0:
        return bytes(8)
    power = -(-math.frexp(number)[1] // 4)
    fraction = int(abs(number) / 16.0**power * 2**56)
    return bytes([128 * (number < 0) + power + 64]) + fraction.to_bytes(7)


def write_transport(table, path):
    """Columns are numbers, dates, or text of up to 8 letters."""
    described, columns = b"", []
    for at, (name, column) in enumerate(table.items()):
        is_date = column.dtype.kind == "M"
        is_text = not is_date and column.dtype.kind not in "if"
        values = (column - pd.Timestamp("1960-01-01")).dt.days if is_date else column
        columns.append([v.ljust(8).encode() if is_text else _ibm(v) for v in values])
        names = f"{name:8}{'':40}{'DATE' * is_date:8}".encode()
        fields = (1 + is_text, 0, 8, at + 1, names, 9 * is_date, 0, 0, b" " * 8, 0, 0, 8 * at)
        described += struct.pack(">4h56s3h2x8s2hi52x", *fields)
    system = f"{'9.4':8}{'Linux':8}{'':24}{_STAMP}{_STAMP}{'':64}"
    records = [
        _header("LIBRARY"),
        f"{'SAS':8}{'SAS':8}{'SASLIB':8}{system}".encode(),
        _header("MEMBER", "0" * 17 + "16" + "0" * 8 + "140"),
        _header("DSCRPTR"),
        f"{'SAS':8}{'STUDY':8}{'SASDATA':8}{system}".encode(),
        _header("NAMESTR", f"{len(columns):010}" + "0" * 20),
        described,
        _header("OBS"),
        b"".join(b"".join(row) for row in zip(*columns, strict=True)),
    ]
    path.write_bytes(b"".join(map(_padded, records)))
