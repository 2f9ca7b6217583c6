from contextlib import closing

import pytest
import redis

from plait.api.client import Client
from plait.transport.admin import AclUsers
from plait.transport.keys import Keys, Stream
from plait.transport.server import LocalRedis
from plait.transport.shards import find_shards
from plait.transport.urls import USER_PREFIX, anonymous, as_user, redirect, trusting
from tests.support.cluster import Cluster, eventually
from tests.support.held import assignments, held_job


def users_of(cluster, job):
    return [name for name in cluster.on_shards(redis.Redis.acl_users) if job.id in name]


def dial(url):
    return redis.Redis.from_url(url, protocol=2, driver_info=None)


def test_a_tasks_user_writes_only_its_own_streams_and_reads_only_those_meant_for_it():
    def key(writer, reader, group="job", attempt=1):
        return Keys(group, attempt, "run").key(Stream(writer, reader), "a:1:all:b", "0")

    own = [key(1, None), key(1, 2)]
    addressed = [key(0, 1), key(2, None)]
    foreign = [key(0, 2), key(11, 0), key(0, 11), key(1, None, attempt=11), key(1, 1, "job2")]
    users = AclUsers("secret")
    with LocalRedis() as server, closing(find_shards(server.url)[0]) as shard:
        assert users.keep([shard], [("job", 1, 1)]) is None
        task = dial(users.url(server.url, ("job", 1, 1)))

        def may(*command):
            try:
                task.execute_command(*command)
            except redis.exceptions.NoPermissionError:
                return False
            return True

        writes = [("XADD", "*", "f", "v"), ("XTRIM", "MAXLEN", 0), ("XDEL", "1-0")]
        for name in own + addressed + foreign:
            for verb, *rest in [*writes, ("EXPIRE", 9), ("UNLINK",)]:
                assert may(verb, name, *rest) == (name in own), (verb, name)
            assert may("XRANGE", name, "-", "+") == (name not in foreign), name
            assert may("XREAD", "STREAMS", name, 0) == (name not in foreign), name
        for command in ("SCAN 0", "KEYS *", "ACL LIST", "FLUSHALL", "EVAL return 0", "CLIENT LIST"):
            assert not may(*command.split()), command
        assert not may("SUBSCRIBE", Keys("job", 1).presence(0, "nonce"))

        assert AclUsers("another coordinator's").keep([shard], []) is None
        assert may("EXISTS", own[0])
        users.keep([shard], [])
        with pytest.raises((redis.AuthenticationError, redis.ConnectionError)):
            task.exists(own[0])
        assert shard.call(redis.Redis.acl_users) == ["default"]


def test_a_running_task_has_a_user_through_restarts_and_it_ends_with_the_attempt(
    enrolled, tmp_path
):
    def login():
        [work] = eventually(lambda: assignments(enrolled, enrolled.workers[0]), "an assignment")
        return work["redis_url"]

    with held_job(enrolled, tmp_path) as (job, gate):
        first = login()
        assert enrolled.redis.password not in first
        assert len(users_of(enrolled, job)) == 2
        with pytest.raises(redis.exceptions.NoPermissionError):
            dial(first).xadd(f"plait:{job.id}:1:1:all:forged", {"f": ""})

        enrolled.coordinator.kill()
        enrolled.start_coordinator()
        assert login() == first
        assert dial(first).exists(f"plait:{job.id}:1:0:all:none") == 0

        enrolled.redis.restart()
        gate.open()
        assert (job.wait(90).state, job.status().attempt) == ("succeeded", 2)
    eventually(lambda: not users_of(enrolled, job), "the users to go")
    with pytest.raises(redis.AuthenticationError):
        dial(first).exists("any")


@pytest.mark.parametrize(
    "url",
    [
        "redis://:master@host:1/2",
        "rediss://admin:master@[::1]:1?ssl_keyfile=master&ssl_password=master",
        "redis://host?password=master&db=2",
        "unix:///run/redis.sock?password=master",
    ],
)
def test_no_form_of_url_hands_its_own_password_on(url):
    given = as_user(url, f"{USER_PREFIX}x", "mine")
    assert "master" not in given + anonymous(url)
    options, original = map(redis.connection.parse_url, (trusting(given, "/ca.pem"), url))
    assert (options["username"], options["password"]) == (f"{USER_PREFIX}x", "mine")
    assert all(options.get(name) == original.get(name) for name in ("host", "port", "path", "db"))


def test_a_workers_own_url_keeps_the_tasks_login_if_there_is_one():
    own = "rediss://:own@near:1?ssl_certfile=mine"
    task = f"{USER_PREFIX}x:secret"
    assert redirect(f"redis://{task}@far:2", own) == f"rediss://{task}@near:1?ssl_certfile=mine"
    assert redirect("redis://:shared@far:2", own) == own


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_where_redis_refuses_acl_the_configured_url_is_used_unless_users_are_required(
    tmp_path, mode
):
    with (
        LocalRedis('rename-command ACL ""') as server,
        Cluster(tmp_path, server.url, lease=20, task_users=mode) as cluster,
    ):
        (tmp_path / "x.csv").write_text("x\n1\n")
        worker = cluster.add_worker("north")
        if mode == "required":
            job = cluster.client.submit({"algorithm": "descent", "tasks": 1})
            assert "refuses to manage ACL users" in job.status().waiting_for[0].reason
            return
        with held_job(cluster, tmp_path, ["north"]) as (job, gate):
            assert assignments(cluster, worker)[0]["redis_url"] == server.url
            gate.open()
            assert job.wait(60).state == "succeeded"
        assert not cluster.client.status().redis.task_users


@pytest.mark.slow
def test_no_site_is_handed_the_password_of_the_public_url_even_while_redis_is_away(tmp_path):
    with LocalRedis() as server:
        public = server.url.replace("127.0.0.1", "localhost")
        with Cluster(tmp_path, server.url, lease=20, public_redis_url=public) as cluster:
            (tmp_path / "x.csv").write_text("x\n1\n")
            token = cluster.client.add_site("north").token
            worker = cluster.add_worker("north", token=token)
            with held_job(cluster, tmp_path, ["north"]), Client(cluster.url, token) as site:
                [before] = assignments(cluster, worker, token)
                cluster.coordinator.kill()
                server.kill()
                cluster.start_coordinator()
                [after] = assignments(cluster, worker, token)
                assert before["redis_url"] == after["redis_url"]
                assert f"@localhost:{server.port}" in after["redis_url"]
                assert server.password not in str(after) + site.status().model_dump_json()
