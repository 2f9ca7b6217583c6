import pytest

from plait.readers import as_source, read_table


@pytest.fixture
def read(tmp_path):
    """Save text or bytes as a file, and read it back as a dict of columns."""

    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(as_source(path, options)).to_dict(as_series=False)

    return read
