import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from plait.transport.server import LocalRedis, free_port
from tests.support import frontends
from tests.support.cluster import Cluster, TunnelUrl
from tests.support.torch_ranks import network, run_ranks, train

pytestmark = pytest.mark.torch


def train_and_sum_in_a_subgroup(rank):
    weights, total = train(DistributedDataParallel(network()), range(3)), torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    return np.append(weights, total.item())


def test_ddp_trains_through_the_tunnel_as_it_does_directly(tmp_path):
    address = ("127.0.0.1", free_port())
    with (
        LocalRedis() as redis,
        Cluster(tmp_path, redis.url) as hub,
        frontends.nginx(tmp_path, address, hub.url),
    ):
        token = hub.client.add_token("ada", "analyst").token
        tunnel = TunnelUrl(hub, token, f"http://127.0.0.1:{address[1]}/plait")
        ours, direct = (
            run_ranks(url, 2, train_and_sum_in_a_subgroup) for url in (tunnel, redis.url)
        )
    np.testing.assert_array_equal(ours, direct)
    assert ours[0][-1] == 2
