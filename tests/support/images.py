"""Base images for the tests that use Docker.

Users get the official Python and Redis images. A machine that cannot pull them gets a stand-in
for both, built once from Debian's packages and kept in the engine. To get ready ahead of a test
run, use `python -m tests.support.images redis`, or `plait` for the layers of Plait's own image.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.command import ROOT

_PACKAGES = "libstdc++6,python3,python3-venv,redis-server"


@dataclass(frozen=True)
class BaseImage:
    official: str

    @property
    def stand_in(self):
        """The tag follows the packages, so a kept image is never out of date."""
        return f"plait-stand-in-debian:{_digest(_PACKAGES)}"

    def is_available(self):
        """Whether there is a Docker engine, and `resolve` has a way to get it this image."""
        if not engine_answers():
            return False
        return shutil.which("mmdebstrap") is not None or self._find() is not None

    def resolve(self):
        """The name under which the engine has this image, once it has been pulled or built."""
        with _alone(self.stand_in):
            if name := self._find():
                return name
            self.build_stand_in()
            return self.stand_in

    def _find(self):
        for name in (self.official, self.stand_in):
            if _docker_succeeds("image", "inspect", name):
                return name
        return self.official if _docker_succeeds("pull", self.official, timeout=300) else None

    def build_stand_in(self):
        if shutil.which("mmdebstrap") is None:
            raise RuntimeError(
                f"{self.official} cannot be pulled, and its stand-in needs mmdebstrap installed"
            )
        with tempfile.TemporaryDirectory() as folder:
            archive = f"{folder}/root.tar"
            bootstrap = [
                "mmdebstrap",
                "--variant=essential",
                f"--include={_PACKAGES}",
                "--dpkgopt=force-unsafe-io",
                "--dpkgopt=path-exclude=/usr/share/doc/*",
                "--dpkgopt=path-exclude=/usr/share/locale/*",
                "--dpkgopt=path-exclude=/usr/share/man/*",
                "bookworm",
                archive,
            ]
            subprocess.run(bootstrap, check=True)
            subprocess.run(["docker", "import", archive, self.stand_in], check=True)


PYTHON = BaseImage("python:3.11-slim-bookworm")
REDIS = BaseImage("redis:7.2-bookworm")


def nginx():
    """The official image, or else this machine's nginx and its libraries on the stand-in."""
    official, name = "nginx:1.28-alpine", "plait-stand-in-nginx"
    if _docker_succeeds("image", "inspect", official) or _docker_succeeds("pull", official):
        return official
    program, base = shutil.which("nginx"), REDIS.resolve()
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    with _alone(name), tempfile.TemporaryDirectory() as folder:
        for file in [program, *re.findall(r"=> (/\S+)", linked)]:
            shutil.copy(file, folder)
        Path(folder, "Dockerfile").write_text(
            f"FROM {base}\nCOPY . /usr/local/sbin/\nENV LD_LIBRARY_PATH=/usr/local/sbin\n"
        )
        subprocess.run(["docker", "build", "-q", "-t", name, folder], check=True)
    return name


def python_for_builds():
    """A Python image in which `pip install` finds what Plait's Dockerfile asks for."""
    base = PYTHON.resolve()
    if base == PYTHON.official:
        return base
    # A machine that cannot pull may not let containers reach an index either, so this image
    # holds the wheels. Its tag follows the pins.
    pins = _pins_for_stand_in()
    name = f"plait-stand-in-wheels:{_digest(base, *pins)}"
    with _alone("plait-stand-in-wheels"), tempfile.TemporaryDirectory() as folder:
        if _docker_succeeds("image", "inspect", name):
            return name
        venv.create(f"{folder}/venv", with_pip=True)
        download = [f"{folder}/venv/bin/pip", "download", "-q", "-d", f"{folder}/image/wheels"]
        download += ["--only-binary=:all:", "--python-version=3.11", "hatchling", *pins]
        subprocess.run(download, check=True)
        Path(folder, "image", "Dockerfile").write_text(
            f"FROM {base}\nCOPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels\n"
        )
        subprocess.run(["docker", "build", "-q", "-t", name, f"{folder}/image"], check=True)
    return name


def build_plait(*options):
    base = f"--build-arg=PYTHON_IMAGE={python_for_builds()}"
    command = ["docker", "build", "--force-rm", "-f", "deploy/Dockerfile", base, *options, "."]
    subprocess.run(command, cwd=ROOT, check=True)


def _pins_for_stand_in():
    debian = {"python_version": "3.11", "python_full_version": "3.11.2", "sys_platform": "linux"}
    lines = (ROOT / "requirements/runtime.txt").read_text().splitlines()
    return [
        f"{pin.name}{pin.specifier}"
        for pin in map(Requirement, lines)
        if pin.marker is None or pin.marker.evaluate(debian)
    ]


def _digest(*words):
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]


@contextmanager
def _alone(name):
    """Test processes run side by side, and only one of them should do the building."""
    with Path(tempfile.gettempdir(), f"{name}-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def engine_answers():
    return shutil.which("docker") is not None and _docker_succeeds("info")


def _docker_succeeds(*arguments, timeout=30):
    try:
        done = subprocess.run(["docker", *arguments], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


if __name__ == "__main__":
    {"redis": REDIS.resolve, "plait": build_plait}[sys.argv[1]]()
