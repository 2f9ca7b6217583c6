import os
import subprocess
import sys

import psutil

from tests.support.cluster import eventually, is_running

OWNER = """
from plait.transport.server import LocalRedis
with LocalRedis() as server:
    print(server.pid, flush=True)
    input()
"""


def test_a_local_redis_and_its_folder_go_with_an_owner_that_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", OWNER], env=variables, **pipes) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        assert list(tmp_path.iterdir())
        owner.kill()
    eventually(lambda: not is_running(server), "the server to end", timeout=10)
    eventually(lambda: not list(tmp_path.iterdir()), "its folder to go", timeout=10)
