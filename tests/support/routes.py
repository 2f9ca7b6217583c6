"""Makes groups take a given route. PLAIT_TEST_ROUTE names the one for a whole run of tests."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager

from plait.transport.admin import REDUCER_RULES, REDUCER_USER
from plait.transport.keys import REDUCER_SEATS, taken_seats
from plait.transport.shards import find_shards, open_shards
from plait.transport.urls import as_user
from tests.support.cluster import eventually

ENVIRONMENTS = {
    "redis": {"PLAIT_SHARED_MEMORY": "off", "PLAIT_REDUCERS": "auto"},
    "shared-memory": {"PLAIT_SHARED_MEMORY": "on", "PLAIT_REDUCERS": "auto"},
    "reducer": {"PLAIT_SHARED_MEMORY": "off", "PLAIT_REDUCERS": "always"},
}
OF_THE_RUN = os.environ.get("PLAIT_TEST_ROUTE") or "redis"
EVERY_ROUTE = {"PLAIT_SHARED_MEMORY": "on", "PLAIT_REDUCERS": "always"}
REDUCER_PASSWORD = "a reducer's password"

_REDUCER = """
import math, os, sys, threading
from plait.reducer import serve
# End with the test run, even if that is killed.
threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
serve(sys.argv[1], lambda: print(flush=True), math.inf)
"""


def take(route, monkeypatch):
    for name, value in ENVIRONMENTS[route].items():
        monkeypatch.setenv(name, value)
    if route == "redis":
        monkeypatch.setenv("PLAIT_REDUCERS", "off")


def count_reducers(url):
    with open_shards(url, 5) as shards:
        return len(taken_seats(shards[0].call(lambda c: c.pubsub_numsub(*REDUCER_SEATS))))


class Reducer:
    """A reducer's process, with no more than a reducer's rights in the Redis at `url`."""

    def __init__(self, url):
        self.url, self.process = url, None

    def start(self):
        """Start it, unless it is running. Its user must be there."""
        if self.process is None or self.process.poll() is not None:
            self.kill()
            command = [sys.executable, "-c", _REDUCER]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            login = as_user(self.url, REDUCER_USER, REDUCER_PASSWORD)
            self.process = subprocess.Popen([*command, login], **pipes)
            assert self.process.stdout.readline()
        return self

    def kill(self):
        if self.process is not None:
            with self.process:
                self.process.kill()


@contextmanager
def reducer(url):
    """A `Reducer` for a Redis that has no coordinator to make its user."""
    rules = ("on", f">{REDUCER_PASSWORD}", *REDUCER_RULES)
    for shard in find_shards(url):
        with closing(shard):
            shard.call(lambda client: client.execute_command("ACL SETUSER", REDUCER_USER, *rules))
    before, running = count_reducers(url), Reducer(url)
    try:
        yield running.start()
    finally:
        running.kill()
    eventually(lambda: count_reducers(url) <= before, "the reducer's seat to be free")
