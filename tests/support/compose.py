"""Brings docker-compose.yml up as a project of its own, on a free loopback port."""

import json
import secrets
import subprocess
from itertools import islice

import pytest

from plait.api.client import Client
from plait.transport.server import free_port
from tests.support import images
from tests.support.command import ROOT, TOOLS, environment


def compose_programs():
    """A current Compose and then `docker-compose`, where the machine has them. Never empty."""
    current = filter(_works, (["docker", "compose"], [str(TOOLS / "docker-compose")]))
    found = [*islice(current, 1), *filter(_works, [["docker-compose"]])]
    return found or [["docker", "compose"]]


def _works(program):
    try:
        return subprocess.run([*program, "version"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode != 0:
        pytest.fail(f"{command} ended with {done.returncode}:\n{done.stdout}\n{done.stderr}")
    return done.stdout


class Stack:
    """A context manager that leaves no container, volume, network or tagged image."""

    def __init__(self, program, data):
        self.program = program
        self.name = f"plaittest{secrets.token_hex(4)}"
        self.port = free_port()
        self.images = [self.name]
        self.environment = environment(
            COMPOSE_PROJECT_NAME=self.name,
            COMPOSE_FILE=ROOT / "docker-compose.yml",
            COMPOSE_HTTP_TIMEOUT=300,
            PLAIT_IMAGE=self.name,
            PLAIT_PYTHON_IMAGE=images.python_for_builds(),
            PLAIT_REDIS_IMAGE=images.REDIS.resolve(),
            PLAIT_PORT=self.port,
            PLAIT_DATA=data,
            PLAIT_LEASE=4,
        )

    def __enter__(self):
        try:
            self.compose("up", "-d")
            self.token = self.compose("exec", "-T", "coordinator", "plait", "token").strip()
            self.client = Client(f"http://127.0.0.1:{self.port}", self.token, patience=120)
            self.client.wait_for_sites(["biscoe", "dream", "torgersen", "local"], timeout=120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if hasattr(self, "client"):
            self.client.close()
        print(self.compose("logs", "--no-color", "--tail", "30"))
        self.compose("down", "--volumes", "--timeout", "2")
        # The layers stay, which spares the next build most of its work.
        subprocess.run(["docker", "rmi", "--no-prune", *self.images], capture_output=True)

    def compose(self, *arguments):
        return output_of([*self.program, *arguments], cwd=ROOT, env=self.environment)

    def containers(self, *services):
        """What `docker inspect` says of the services' containers, or of all."""
        ids = self.compose("ps", "-q", *services).split()
        return json.loads(output_of(["docker", "inspect", *ids]))
