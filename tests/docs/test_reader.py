"""The reader must notice an example that is wrong."""

import pytest

from tests.docs.pages import blocks_of
from tests.docs.reader import Reader


@pytest.fixture
def follow(tmp_path, redis_url):
    def run(commands, shown=None):
        output = f"```text\n{shown}\n```\n" if shown else ""
        reader.follow(blocks_of("page.md", f"# Title\n\n```sh\n{commands}\n```\n\n{output}"))

    with Reader(tmp_path, redis_url) as reader:
        yield run


def test_variables_last_from_block_to_block_and_dots_stand_for_anything(follow):
    follow("last=12")
    follow("seq 8 $last", "8\n...\n1...2")


@pytest.mark.parametrize(
    ("commands", "shown"),
    [
        ("false\ntrue", None),
        ("false | cat", None),
        ("export name=$(false)", None),
        ("false & true; wait $!", None),
        ("echo 1", "2"),
        ("seq 2", "1"),
        ("seq 3", "1...3"),
        ("echo Error: no >&2", "Error: no"),
        ("echo Error: other >&2; false", "Error: no"),
    ],
)
def test_a_command_that_fails_or_prints_something_else_fails_the_page(follow, commands, shown):
    with pytest.raises(AssertionError, match="printed"):
        follow(commands, shown)


@pytest.mark.parametrize(
    "words", ["https://example.org", "redis://127.0.0.1:1234", "pip install x"]
)
def test_a_block_that_would_reach_beyond_the_test_is_not_run(follow, words):
    with pytest.raises(AssertionError, match="needs a stand-in"):
        follow(f"echo {words}")
