"""What the coordinator learns of a Redis that answers, but on which no job could run."""

import pytest
import redis

import plait
from plait.errors import TransportError
from plait.transport import admin
from plait.transport.admin import check_server
from plait.transport.server import LocalRedis, free_port
from tests.support.servers import demoted


@pytest.fixture
def server():
    with LocalRedis() as server, redis.Redis.from_url(server.url, protocol=2) as server.client:
        yield server


def test_a_replica_is_named_as_one_until_it_is_promoted(server):
    with demoted(server):
        assert server.client.ping()
        with pytest.raises(TransportError, match="read-only replica; promote it"):
            check_server(server.url)
        with pytest.raises(TransportError, match="read-only replica; promote it"):
            plait.join(server.url, "g", rank=0, size=1)
    assert check_server(server.url) == []
    assert server.client.dbsize() == 0


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("CONFIG SET min-replicas-to-write 1", "Not enough good replicas"),
        ("CONFIG SET maxmemory 1", "is full"),
        ("CLIENT PAUSE 9000 WRITE", "Timeout"),
        ("ACL SETUSER default -xadd", "no permissions"),
    ],
)
def test_a_server_that_answers_a_ping_and_takes_no_write_is_a_problem(
    server, command, reason, monkeypatch
):
    monkeypatch.setattr(admin, "_RETRY_SECONDS", 0.3)
    server.client.execute_command(*command.split())
    assert server.client.ping()
    with pytest.raises(TransportError, match=reason):
        check_server(server.url)


def test_a_cluster_that_is_down_is_a_problem():
    with (
        LocalRedis("cluster-enabled yes", f"cluster-port {free_port()}") as node,
        pytest.raises(TransportError, match="slot not served"),
    ):
        check_server(node.url)


def test_a_login_that_tasks_do_not_share_needs_no_right_to_their_commands(server):
    server.client.execute_command("ACL", "SETUSER", "default", "-xadd")
    assert check_server(server.url, tasks_share_login=False) == []
    with demoted(server), pytest.raises(TransportError, match="read-only replica"):
        check_server(server.url, tasks_share_login=False)


def test_version_6_2_is_warned_of_and_an_older_one_refused(server, monkeypatch):
    monkeypatch.setattr(admin, "_info", lambda _: {"redis_version": "6.2.14"})
    [warning] = check_server(server.url)
    assert "version 6.2.14; Plait needs 7.0" in warning
    monkeypatch.setattr(admin, "_info", lambda _: {"redis_version": "6.0.16"})
    with pytest.raises(TransportError, match=r"version 6\.0\.16; Plait needs 7\.0"):
        check_server(server.url)
