import pytest

from tests.promises.exports import TORCH, breaks, exports_of, stored

pytestmark = [pytest.mark.torch, pytest.mark.smoke]


def test_the_module_has_all_that_it_had():
    assert stored(with_torch=True)
    assert breaks(stored(with_torch=True), exports_of(TORCH)) == []
