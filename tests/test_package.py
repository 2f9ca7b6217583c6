"""The package's surface, and the manual's examples and links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import plait

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_exports_are_these_and_all_load():
    assert [getattr(plait, name).__name__ for name in plait.__all__] == [
        "Client",
        "FederatedMatrix",
        "FederationMap",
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


def test_the_example_on_the_page_about_groups_runs(redis_url):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/groups.md").read_text(), re.DOTALL)
    environment = os.environ | {"PLAIT_REDIS_URL": redis_url, "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], env=environment | {"RANK": rank})
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
