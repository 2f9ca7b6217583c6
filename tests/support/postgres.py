"""A private PostgreSQL server on loopback, from Debian's package or from PATH."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from plait.transport.server import free_port


def _programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    initdb = next(filter(None, found), None)
    assert initdb, "these tests need PostgreSQL's server: apt-get install postgresql"
    return Path(initdb).resolve().parent


class Postgres:
    """It refuses to run as root, so root's tests run it as nobody."""

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="plait-postgres-"))
        self._process = None
        self.password, self.port = secrets.token_hex(16), free_port()
        self.url = f"postgresql://plait:{self.password}@127.0.0.1:{self.port}/postgres"
        self._as = {"cwd": self._folder, "stdin": subprocess.DEVNULL}
        try:
            (self._folder / "password").write_text(self.password)
            if os.geteuid() == 0:
                self._as["user"] = "nobody"
                for path in (self._folder, self._folder / "password"):
                    shutil.chown(path, "nobody")
            options = "-D data -U plait --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N"
            made = subprocess.run(
                [_programs() / "initdb", *options.split()], capture_output=True, **self._as
            )
            assert made.returncode == 0, made.stderr.decode()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start(self):
        log = self._folder / "log"
        command = [_programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", ""]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "-p", str(self.port)], stdout=output, stderr=output, **self._as
            )
        deadline = time.monotonic() + 60
        while b"ready to accept connections" not in log.read_bytes():
            assert self._process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def kill(self):
        """End it with no shutdown checkpoint, so that the next start recovers as from a crash."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
