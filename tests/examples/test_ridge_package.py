import re
import subprocess
import sys

from tests.support.command import RIDGE, ROOT


def test_the_examples_own_tests_pass_from_its_folder():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-c", "pyproject.toml"]
    done = subprocess.run(command, cwd=RIDGE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "2 passed" in done.stdout


def test_the_manual_quotes_the_example_as_it_is():
    manual = (ROOT / "docs/your-own-algorithm.md").read_text()
    quoted = re.findall(r"```(?:python|toml|dockerfile)\n(.*?)```", manual, re.DOTALL)
    files = [path.read_text() for path in RIDGE.iterdir() if path.is_file()]
    assert len(quoted) == 4
    for block in quoted:
        assert any(block in text for text in files), block
