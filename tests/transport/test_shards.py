"""Redis Cluster and TLS."""

import threading
from contextlib import closing
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import redis

import plait
from plait.errors import GroupError, TransportError
from plait.transport.connections import connection_options
from plait.transport.server import LocalRedis
from plait.transport.shards import Shard, find_shards
from plait_cli.checks import check_cluster
from tests.support import servers
from tests.support.cluster import Cluster, eventually
from tests.support.ranks import outcomes_of, run_ranks


@pytest.fixture(scope="module")
def nodes():
    with servers.redis_cluster(3) as nodes:
        yield nodes


def traffic(nodes):
    counts = []
    for node in nodes:
        with redis.Redis.from_url(node.url) as client:
            stats = client.info("stats")
        counts.append([stats["total_net_input_bytes"], stats["total_net_output_bytes"]])
    return np.array(counts)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_one_groups_bytes_spread_evenly_over_the_shards(nodes, size):
    before = traffic(nodes)
    totals = run_ranks(nodes[1].url, size, lambda g: set(g.all_reduce(np.ones(3 << 20))))
    assert totals == [{size}] * size
    moved = traffic(nodes) - before
    np.testing.assert_allclose(moved / moved.sum(axis=0), 1 / 3, rtol=0.1)


@pytest.mark.parametrize("lost", range(3))
def test_a_shard_that_loses_its_data_ends_the_group_on_every_rank(nodes, lost):
    flushed = threading.Barrier(2, redis.Redis.from_url(nodes[lost].url).flushall)

    def body(group):
        group.all_reduce(np.ones(1 << 20))
        flushed.wait()
        for _ in range(50):
            assert set(group.all_reduce(np.ones(1 << 20))) == {2}

    outcomes = outcomes_of(nodes[0].url, 2, body)
    assert all(isinstance(outcome, GroupError) for outcome in outcomes)
    assert any("lost the group's streams" in str(outcome) for outcome in outcomes)


def test_tls_carries_chunks_and_refuses_an_unknown_ca(tmp_path):
    certificates = servers.Certificates.make(tmp_path)
    with servers.tls_redis(certificates) as url:
        trusting = f"{url}?ssl_ca_certs={certificates.ca}"
        for total in run_ranks(trusting, 3, lambda g: g.all_reduce(np.arange(1e6))):
            np.testing.assert_array_equal(total, 3 * np.arange(1e6))
        with pytest.raises(TransportError, match="certificate verify failed"):
            plait.join(url, "g", rank=0, size=1)


@pytest.mark.slow
def test_a_tls_cluster_that_announces_addresses_is_verified_against_the_urls_host(tmp_path):
    certificates = servers.Certificates.make(tmp_path, "localhost")
    with (
        servers.tls_cluster(certificates, "localhost") as url,
        Cluster(tmp_path, url, ca=certificates.ca) as cluster,
    ):
        trusting = f"{url}?ssl_ca_certs={certificates.ca}"
        for total in run_ranks(trusting, 2, lambda g: g.all_reduce(np.arange(1e6))):
            np.testing.assert_array_equal(total, 2 * np.arange(1e6))

        def doctor(redis_url=None):
            found = check_cluster(cluster.url, cluster.token, certificates.ca, None, redis_url)
            return [finding for finding in found if finding.check == "redis"]

        eventually(cluster.is_ready, "Redis")
        assert [finding.verdict for finding in doctor()] == ["ok"] * 3

        misnamed = trusting.replace("@localhost", "@127.0.0.1")
        assert "a host name that it lists" in doctor(misnamed)[0].mend
        with pytest.raises(TransportError, match="IP address mismatch"):
            find_shards(misnamed, "g", 0.3)


@pytest.mark.parametrize("name", ["127.0.0.1", "elsewhere.invalid"])
def test_a_node_may_have_a_certificate_for_its_own_address_but_for_no_third(tmp_path, name):
    certificates = servers.Certificates.make(tmp_path, name)
    with servers.tls_redis(certificates) as url:
        url = f"{url.replace('127.0.0.1', 'localhost')}?ssl_ca_certs={certificates.ca}"
        with closing(Shard(connection_options(url, 5) | {"host": "127.0.0.1"}, 0)) as node:
            if name == "127.0.0.1":
                assert node.call(redis.Redis.ping)
            else:
                with pytest.raises(TransportError, match="mismatch"):
                    node.call(redis.Redis.ping)


def test_a_unix_socket_carries_chunks():
    with TemporaryDirectory() as folder, LocalRedis(f"unixsocket {folder}/s") as server:
        url = f"unix://:{server.password}@{folder}/s"
        assert run_ranks(url, 2, lambda g: set(g.all_reduce(np.ones(1 << 18)))) == [{2}] * 2
