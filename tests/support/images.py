"""Base images for the tests that use Docker.

Users get the official Python and Redis images. A machine that cannot pull them gets stand-ins,
built once from Debian's packages and kept in the engine. `python -m tests.support.images` gets
both ready ahead of a test run.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BaseImage:
    official: str
    stand_in: str
    variant: str
    packages: str

    def resolve(self):
        """The name under which the engine has this image, once it has been pulled or built."""
        # Test processes run side by side, and only one of them should do the building.
        lock_name = f"{self.stand_in.replace(':', '-')}-{os.getuid()}.lock"
        with Path(tempfile.gettempdir(), lock_name).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for name in (self.official, self.stand_in):
                if _docker_succeeds("image", "inspect", name):
                    return name
            if _docker_succeeds("pull", self.official, timeout=300):
                return self.official
            self.build_stand_in()
            return self.stand_in

    def build_stand_in(self):
        if shutil.which("mmdebstrap") is None:
            raise RuntimeError(
                f"{self.official} cannot be pulled, and its stand-in needs mmdebstrap installed"
            )
        with tempfile.TemporaryDirectory() as folder:
            archive = f"{folder}/root.tar"
            bootstrap = [
                "mmdebstrap",
                f"--variant={self.variant}",
                f"--include={self.packages}",
                "--dpkgopt=force-unsafe-io",
                "--dpkgopt=path-exclude=/usr/share/doc/*",
                "--dpkgopt=path-exclude=/usr/share/locale/*",
                "--dpkgopt=path-exclude=/usr/share/man/*",
                "bookworm",
                archive,
            ]
            subprocess.run(bootstrap, check=True)
            subprocess.run(["docker", "import", archive, self.stand_in], check=True)


PYTHON = BaseImage(
    official="python:3.11-slim-bookworm",
    stand_in="plait-stand-in-python:bookworm",
    variant="essential",
    packages="python3,python3-venv",
)
REDIS = BaseImage(
    official="redis:7.2-bookworm",
    stand_in="plait-stand-in-redis:bookworm",
    variant="essential",
    packages="redis-server",
)


def engine_answers():
    return shutil.which("docker") is not None and _docker_succeeds("info")


def _docker_succeeds(*arguments, timeout=30):
    try:
        done = subprocess.run(["docker", *arguments], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        print(*pool.map(BaseImage.resolve, (PYTHON, REDIS)), sep="\n")
