"""Python programs and jobs that were written against a release keep working."""

import ast
from pathlib import Path

import pytest

import plait
from tests.promises.exports import breaks, exports, stored


def test_the_library_has_all_that_it_had():
    assert breaks(stored(with_torch=False), exports()) == []


def test_the_built_in_algorithms_import_only_promised_names():
    imported = {
        f"{node.module}.{alias.name}"
        for path in Path(plait.__file__).with_name("algorithms").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "plait"
        for alias in node.names
        if not node.module.startswith("plait.algorithms")
    }
    assert "plait.Task" in imported
    promised = [*stored(with_torch=False), *stored(with_torch=True)]
    assert imported - {line.partition("(")[0] for line in promised} == set()


def test_a_method_or_an_argument_that_goes_is_missed(monkeypatch):
    before = exports()
    monkeypatch.delattr(plait.Tail, "purge")
    monkeypatch.setattr(plait.Task, "steps", lambda self, number=None: None)
    assert sorted(breaks(before, exports())) == ["Tail.purge()", "Task.steps(count=None)"]


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("f(a, b=1, *, c=2, d=3)", False),
        ("f(a=0, b=1, c=2)", False),
        ("g(a, b=1, *, c=2)", True),
        ("f", True),
        ("f(a, b=1)", True),
        ("f(a, b=1, *, renamed=2)", True),
        ("f(a, *, b=1, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", True),
        ("f(a, b, *, c=2)", True),
        ("f(a, b=5, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", True),
    ],
)
def test_a_change_is_a_break_if_an_old_call_would_fail_or_differ(new, is_break):
    assert bool(breaks(["f(a, b=1, *, c=2)"], [new])) == is_break
