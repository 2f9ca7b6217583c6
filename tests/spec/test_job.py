from plait.spec.job import files_named


def test_files_are_found_at_any_depth_and_a_parameter_called_file_is_none():
    params = {"a": {"file": "one"}, "b": [1, {"c": {"file": "two"}}], "d": {"file": "x", "e": 1}}
    assert list(files_named(params)) == ["one", "two"]
    assert list(files_named({"file": "text"})) == []
