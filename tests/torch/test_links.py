"""The hosts of the slow-link benchmark."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks import links

pytestmark = pytest.mark.torch


def test_hosts_reach_each_other_on_shaped_links_and_leave_nothing_behind():
    own = Path("/proc/thread-self/ns/net").readlink()
    children = psutil.Process().children()
    with pytest.raises(KeyError), links.hosts({"a": 80, "b": 800}) as hosts:  # noqa: PT012
        a, b = hosts.values()
        with a.entered():
            listener = socket.create_server((a.address, 0))
        with b.entered():
            client = socket.create_connection(listener.getsockname(), timeout=30)
        with listener, client, listener.accept()[0] as server, ThreadPoolExecutor() as pool:
            pool.submit(server.sendall, bytes(500_000))
            assert len(client.makefile("rb").read(500_000)) == 500_000

        assert 500_000 < a.bytes_sent() < 1_000_000
        [shaper] = json.loads(a.run("tc", "-j", "qdisc", "show", "dev", links.INTERFACE))
        assert shaper["options"]["rate"] == 10_000_000
        assert [route["dst"] for route in json.loads(a.run("ip", "-j", "route"))] == [
            "198.18.0.0/24"
        ]
        assert Path("/proc/thread-self/ns/net").readlink() == own
        hosts["c"]
    assert psutil.Process().children() == children
