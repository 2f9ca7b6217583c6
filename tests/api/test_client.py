import socket

import pytest

import plait
from plait.api.errors import UnreachableError
from plait.errors import InputError


@pytest.fixture
def closed_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_coordinator_that_is_not_there_is_named_without_any_password(closed_url):
    with (
        plait.Client(closed_url.replace("//", "//ada:secret@"), "t", patience=0.05) as client,
        pytest.raises(UnreachableError, match=f"coordinator at {closed_url}: "),
    ):
        client.workers()


def test_the_url_defaults_to_the_environments(closed_url, monkeypatch):
    monkeypatch.setenv("PLAIT_URL", closed_url + "/")
    with plait.Client() as client:
        assert client.url == closed_url


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": "127.0.0.1:8470"}, "must start with http"),
        ({"token": "abc\ndef"}, "characters that no token has"),
        ({"url": "https://127.0.0.1", "ca": "nowhere.pem"}, "authority in nowhere.pem"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(arguments, cause):
    with pytest.raises(InputError, match=cause):
        plait.Client(**arguments)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"algorithm": "glm", "task": 2}, "did you mean 'tasks'"),
        ({"algorithm": "glm", "tasks": 2, "params": {"tol": float("inf")}}, "finite JSON"),
        ({"algorithm": "glm", "tasks": 2, "params": {"columns": {1, 2}}}, "finite JSON"),
    ],
)
def test_a_job_that_is_wrong_in_itself_is_refused_before_any_call(closed_url, job, cause):
    with plait.Client(closed_url, "t") as client, pytest.raises(InputError, match=cause):
        client.submit(job)
