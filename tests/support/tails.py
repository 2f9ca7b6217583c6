"""Every rank's end of one tail, for a test to drive from a single thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import redis

import plait
from plait.transport.keys import group_pattern
from tests.support.ranks import keys_of, new_name


def together(items, call):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


@contextmanager
def open_tails(url, size, shape=(5, 5), *, name=None, **options):
    name = name or new_name()
    with ExitStack() as stack:
        groups = together(range(size), lambda rank: plait.join(url, name, rank=rank, size=size))
        for group in groups:
            stack.enter_context(group)
        yield together(groups, lambda group: plait.Tail(group, "t", shape, **options))
    assert keys_of(url, name) == []


def put(tail, *fills):
    for fill in fills:
        tail.put(np.full(tail.shape, fill, np.float32))


def drain(tail):
    """The one number that a drain adds to every element."""
    tail.drain_into(target := np.zeros(tail.shape))
    [fill] = np.unique(target)
    return fill


def held_by_redis(url, name):
    """The chunks in the group's streams of updates, and the memory of all its keys."""
    with redis.Redis.from_url(url) as client:
        keys = list(client.scan_iter(group_pattern(name), count=1000))
        chunks = sum(client.xlen(key) for key in keys if b"puts:" in key or b"sums:" in key)
        return chunks, sum(client.memory_usage(key, samples=0) for key in keys)
