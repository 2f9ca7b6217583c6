import pytest

from plait.policy import OPEN
from tests.support.patients import runner


@pytest.fixture(scope="module")
def fit(redis_url):
    def fit(params, parts, policy=OPEN, algorithm="trees", **options):
        return runner(redis_url)(algorithm, params, parts, policy, **options)

    return fit
