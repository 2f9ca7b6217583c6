import logging
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait_cli.logs import _PlainFormatter
from plait_cli.terminal import number, plain, show, table


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text())
def test_no_text_keeps_a_character_that_a_terminal_obeys(text):
    assert not {unicodedata.category(each) for each in plain(text)} & {"Cc", "Cs", "Zl", "Zp"}


def test_escapes_are_spelled_out_and_markup_is_left_alone(capsys):
    show("[red]Zürich[/] \x1b[2J\r\x9b\u202e\nnext")
    assert capsys.readouterr().out == "[red]Zürich[/] \\x1b[2J\\r\\x9b\\u202e\nnext\n"


def test_a_table_aligns_wide_characters_and_keeps_a_cell_on_one_line():
    assert table([("東京", 1), ("a\nbc", 22.5)], "<>") == "東京      1\na\\nbc  22.5"


def test_a_log_entry_is_one_line():
    record = logging.makeLogRecord({"msg": "job %s", "args": ("a\nERROR \x1b[0m",)})
    assert _PlainFormatter().format(record) == "job a\\nERROR \\x1b[0m"


@pytest.mark.parametrize(
    ("value", "cell"),
    [(None, "NA"), (True, "true"), (12345678.9, "12345679"), (1e-9, "1e-09"), (1 / 3, "0.333333")],
)
def test_numbers_are_short(value, cell):
    assert number(value) == cell
