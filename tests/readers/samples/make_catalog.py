"""Writes catalog/formats.sas7bcat, the value labels that SAS keeps beside a data set."""

from ctypes import CDLL, CFUNCTYPE, c_double, c_size_t, c_ssize_t, c_void_p, string_at
from pathlib import Path

DOUBLE = 5

library = CDLL("libreadstat.so.1")
library.readstat_writer_init.restype = library.readstat_add_label_set.restype = c_void_p
with (Path(__file__).parent / "catalog/formats.sas7bcat").open("wb") as file:
    callback = CFUNCTYPE(c_ssize_t, c_void_p, c_size_t, c_void_p)
    write = callback(lambda data, size, _: file.write(string_at(data, size)))
    writer = c_void_p(library.readstat_writer_init())
    library.readstat_set_data_writer(writer, write)
    labels = c_void_p(library.readstat_add_label_set(writer, DOUBLE, b"SEX"))
    for code, label in ((1, b"male"), (2, b"female")):
        library.readstat_label_double_value(labels, c_double(code), label)
    library.readstat_begin_writing_sas7bcat(writer, None)
    library.readstat_end_writing(writer)
