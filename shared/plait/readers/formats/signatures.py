"""The bytes with which the files of binary formats start."""

WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Before Stata 13, a file starts with its version, its byte order, a 1 and a 0.
STATA = (b"<stata_dta>", *(bytes([v, order, 1, 0]) for v in range(104, 116) for order in (1, 2)))
SPSS = (b"$FL2@(#)", b"$FL3@(#)")
SAS = (bytes(12) + b"\xc2\xea\x81\x60", b"HEADER RECORD*******LIB")
SQLITE = (b"SQLite format 3\0",)
