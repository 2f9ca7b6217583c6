import pytest

from plait.errors import InputError
from plait_cli.job_file import read_document


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("1e-8", 1e-8),
        ("-2.5E3", -2500.0),
        (".5", 0.5),
        ("10_000", 10000),
        ("0", 0),
        ("false", False),
        ("", None),
        ("NO", "NO"),
        ("on", "on"),
        ("010", "010"),
        ("1:30", "1:30"),
        ("2024-01-31", "2024-01-31"),
        (".nan", ".nan"),
        ("'5'", "5"),
        ("{<<: {a: 1, b: 2}, a: 3}", {"a": 3, "b": 2}),
    ],
)
def test_a_plain_value_means_what_its_author_meant(tmp_path, written, meant):
    (tmp_path / "job.yaml").write_text(f"value: {written}\n")
    value = read_document(tmp_path / "job.yaml")["value"]
    assert (value, type(value)) == (meant, type(meant))


def test_json_may_have_tabs_and_a_byte_order_mark(tmp_path):
    (tmp_path / "job.json").write_text('{\n\t"seed": 1\n}', encoding="utf-8-sig")
    assert read_document(tmp_path / "job.json") == {"seed": 1}


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("job.yaml", b"seed: 1\nseed: 2\n", "line 2, column 1: 'seed' is given twice"),
        ("job.json", b'{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("job.yaml", b"a: 1\n  b: 2\n", "line 2, column 4"),
        ("job.json", b'{"a":\n}', "line 2, column 1"),
        ("job.json", b'{"a": NaN}', "JSON"),
        ("job.yaml", b"", "must hold fields"),
        ("job.yaml", b"- glm\n", "must hold fields"),
        ("job.yaml", b"a: \xff\n", "not UTF-8"),
        ("job.yaml", b"a: \x00\n", "character"),
        ("job.yaml", b"a: &loop [*loop]\n", "Circular"),
        ("job.yaml", b"a: !!python/name:math.pi\n", "line 1"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        read_document(tmp_path / name)
