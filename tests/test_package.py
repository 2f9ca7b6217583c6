"""The root package's exports."""

import re
import subprocess
import sys

import plait
from tests.support.command import ROOT


def test_the_exports_are_these_and_all_load():
    assert [getattr(plait, name).__name__ for name in plait.__all__] == [
        "Client",
        "FederatedMatrix",
        "Group",
        "ParameterMatrix",
        "PlaitError",
        "Tail",
        "Task",
        "ThresholdEncoder",
        "algorithm",
        "join",
    ]


def test_joining_a_group_loads_no_heavy_library():
    program = "import sys, plait; plait.join; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert {b"numpy", b"fastapi", b"numba", b"polars", b"torch"} & set(loaded.split()) == {b"numpy"}


def test_no_message_advises_installing_plait_by_name():
    """The name `plait` on PyPI is another project's."""
    sources = [path for top in ("shared", "services") for path in (ROOT / top).rglob("*.py")]
    assert [path for path in sources if re.search(r"install \W*plait\b", path.read_text())] == []
