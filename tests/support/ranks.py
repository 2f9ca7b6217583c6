"""Runs a function on every rank of a new group, each in a thread."""

import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import plait
from plait.errors import PeerError
from plait.secure import Member
from plait.transport.keys import group_pattern
from plait.transport.shards import find_shards


def new_name():
    return f"test-{uuid.uuid4().hex}"


def sealing(size):
    """The `members` of a sealed group that is not in secure mode."""
    return [Member(f"site{rank}", b"job", seal=True) for rank in range(size)]


def keys_of(url, name):
    keys = []
    for shard in find_shards(url):
        keys += shard.call(lambda client: list(client.scan_iter(group_pattern(name), count=1000)))
        shard.close()
    return keys


def outcomes_of(url, size, body, *, name=None, timeout=60, members=None, **options):
    """What each rank returned or raised. `url` may be a list, with one for each rank."""
    name = name or new_name()
    urls = [url] * size if isinstance(url, str) else url

    def run(rank):
        own = options | {"timeout": timeout, "member": members[rank] if members else None}
        with plait.join(urls[rank], name, rank=rank, size=size, **own) as group:
            return body(group)

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(run, rank) for rank in range(size)]
    return [rank.exception() or rank.result() for rank in ranks]


def run_ranks(url, size, body, *, name=None, **options):
    """What each rank returned. Raises the first cause of a failure, or if a key is left behind."""
    name = name or new_name()
    outcomes = outcomes_of(url, size, body, name=name, **options)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    assert keys_of(url if isinstance(url, str) else url[0], name) == []
    return outcomes


@contextmanager
def rank_process(url, name, rank, size, body, before=""):
    """A rank in a process of its own. `body` is Python that may use `group`."""
    program = (
        f"import ctypes, os, signal, numpy as np, plait\n{before}\n"
        f"group = plait.join({url!r}, {name!r}, rank={rank}, size={size})\n{body}"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield process
        finally:
            process.kill()


def some_ranks(url, name, ranks, size, body):
    """`outcomes_of` these ranks. The others are in a `rank_process`."""

    def run(rank):
        with plait.join(url, name, rank=rank, size=size) as group:
            return body(group)

    with ThreadPoolExecutor(len(ranks)) as pool:
        running = [pool.submit(run, rank) for rank in ranks]
    return [rank.exception() or rank.result() for rank in running]
