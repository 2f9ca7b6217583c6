"""The root package's exports."""

import subprocess
import sys

import plait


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
