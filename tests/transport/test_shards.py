"""Redis Cluster and TLS."""

import threading

import numpy as np
import pytest
import redis

import plait
from plait.errors import GroupError, TransportError
from tests.support import servers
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
