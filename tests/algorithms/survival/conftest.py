import pytest

from tests.support.patients import runner


@pytest.fixture(scope="module")
def run(redis_url):
    return runner(redis_url)
