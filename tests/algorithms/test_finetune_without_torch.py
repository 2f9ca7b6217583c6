"""`finetune` on a worker that lacks its libraries. The rest is in tests/torch."""

import subprocess
import sys

import pytest

from plait import testing
from plait.algorithms.finetune import finetune
from plait.errors import InputError


def test_a_site_without_the_libraries_says_what_to_install(monkeypatch, redis_url):
    monkeypatch.setitem(sys.modules, "peft", None)
    params = {"model": "m", "task": "causal_lm"}
    with pytest.raises(InputError, match=r"site 'site0' lacks .*peft.*pip install .+\[finetune\]"):
        testing.run(finetune, params, [{"text": ["a"]}], redis_url=redis_url)


def test_loading_the_algorithm_imports_none_of_them():
    heavy = {"PIL", "peft", "torch", "transformers"}
    look = f"import sys, plait.algorithms.finetune; sys.exit(bool({heavy} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", look], check=True)
