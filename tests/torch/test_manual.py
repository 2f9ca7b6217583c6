import pytest

from tests.docs.elsewhere import to_follow
from tests.docs.reader import Reader

pytestmark = [pytest.mark.torch, pytest.mark.smoke]


def test_the_script_on_the_page_about_pytorch_learns_its_weights(tmp_path, redis_url):
    with Reader(tmp_path, redis_url) as reader:
        reader.follow(to_follow("docs/pytorch.md"))
