import pytest

from plait.readers import read_table
from plait.spec.read import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Save text or bytes as a file, and read it back as a dict of columns."""

    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options)).to_dict(as_series=False)

    return read
