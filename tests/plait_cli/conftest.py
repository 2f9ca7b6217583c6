import os
import sys
from typing import NamedTuple
from unittest.mock import patch

import pytest

import plait_cli
from tests.support.command import environment


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def plait(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, from an empty folder. Keywords are its variables."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **variables):
        monkeypatch.setattr(sys, "argv", ["plait", *map(str, arguments)])
        with (
            patch.dict(os.environ, environment(**variables), clear=True),
            pytest.raises(SystemExit) as ending,
        ):
            plait_cli.main()
        return Done(ending.value.code, *capsys.readouterr())

    return run
