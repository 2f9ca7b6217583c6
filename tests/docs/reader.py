"""Does what a page says, at the root of a pretended clone, and checks what the page shows.

`stand_ins` maps text on the page to what takes its place. So the pages' hosts and ports become
the test's own, and a block that still names another address, or installs something, is not run.
"""

import os
import re
import shutil
import socket
import sys
from pathlib import Path

import yaml

from plait.transport.server import free_port
from tests.docs.pages import is_as_shown
from tests.docs.terminal import Terminal
from tests.support.cluster import eventually
from tests.support.command import ROOT, environment

_ADDRESS = re.compile(r"\w+://(?:[^@\s/]*@)?([^\s/:]+)(:\d+|)")
_BEYOND_THE_TEST = re.compile(r"\b(pip install|docker|kubectl|make) ")
_SERVICE = re.compile(r"^plait (up|coordinator) ", re.MULTILINE)


class Reader:
    def __init__(self, scratch, redis_url):
        self.clone, self._port = scratch / "clone", free_port()
        shutil.copytree(ROOT / "examples", self.clone / "examples")
        self.stand_ins = {"redis://127.0.0.1:6379": redis_url, ":8470": f":{self._port}"}
        variables = environment(
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            PLAIT_PORT=self._port,
            PLAIT_URL=f"http://127.0.0.1:{self._port}",
            XDG_STATE_HOME=scratch,
            no_proxy="127.0.0.1",
        )
        self.terminal = Terminal(self.clone, scratch, variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.terminal.close()

    def follow(self, blocks):
        assert blocks, "there is nothing to follow"
        for block in blocks:
            text = self._adapted(block.text)
            self._require_confined(block, text)
            if service := _SERVICE.search(text):
                self._start(service[1], text)
            else:
                self._check(block, self.terminal.paste(_commands_for(block, text)))

    def _adapted(self, text):
        for old, new in self.stand_ins.items():
            text = text.replace(old, new)
        return text

    def _require_confined(self, block, text):
        for host, port in _ADDRESS.findall(text):
            is_own = host == "127.0.0.1" and port and port in " ".join(self.stand_ins.values())
            assert is_own, f"{host}{port} needs a stand-in, in {block}"
        if block.kind == "commands" and (command := _BEYOND_THE_TEST.search(text)):
            raise AssertionError(f"{command[1]} needs a stand-in or a place in ELSEWHERE: {block}")

    def _start(self, service, text):
        """The page leaves a service running, and goes on in another terminal."""
        started = self.terminal.paste(f"{text.rstrip()} &")

        def is_up():
            assert not self.terminal.paste("kill -0 $!").failures, started.err
            if service == "up":
                return started.out.endswith("\n")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        eventually(is_up, f"plait {service}")
        self.terminal.paste(started.out)  # the `export` line of `plait up`

    def _check(self, block, paste):
        story = f"{block}\nprinted:\n{paste.out}\nand on stderr:\n{paste.err}"
        if block.shown and block.shown.startswith("Error:"):
            assert set(paste.failures) == {"1"}, story
            assert is_as_shown(paste.err, "...\n" + self._adapted(block.shown)), story
        else:
            assert not paste.failures, story
            assert block.shown is None or is_as_shown(paste.out, self._adapted(block.shown)), story


def _commands_for(block, text):
    def saved_as(name):
        return f"cat > {name} <<'END OF BLOCK'\n{text}END OF BLOCK\n"

    match block.kind:
        case "commands":
            return text
        case "file":
            return saved_as(block.file)
        case "program":
            return saved_as("example.py") + "python example.py"
        case "job":
            is_registered = isinstance(yaml.safe_load(text).get("dataset"), str)
            return saved_as("job.yaml") + f"plait run job.yaml {'' if is_registered else '--local'}"
    raise AssertionError(f"a reader would not know what to do with {block}")
