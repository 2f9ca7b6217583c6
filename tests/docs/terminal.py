"""One bash that keeps its folder, variables and background jobs from one paste to the next."""

import contextlib
import itertools
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

# Any command that fails is noted, in a pipe or a substitution too. The shell ends when its stdin
# closes, and so with the test run, and takes its jobs along, the latest first.
_SET_UP = """
set -E -o pipefail
trap 'echo $? >> "$_paste.failures"' ERR
trap 'for job in $(jobs -p | tac); do kill $job; wait $job; done' EXIT
"""


class Paste(NamedTuple):
    """What some commands have printed so far, and the status of each that failed."""

    path: Path

    @property
    def out(self):
        return self.path.with_suffix(".out").read_text()

    @property
    def err(self):
        return self.path.with_suffix(".err").read_text()

    @property
    def failures(self):
        return self.path.with_suffix(".failures").read_text().split()


class Terminal:
    def __init__(self, folder, scratch, environment):
        self._scratch, self._numbers = scratch, itertools.count()
        self._shell = subprocess.Popen(
            ["bash"],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._shell.stdin.write(_SET_UP)

    def paste(self, commands):
        paste = Paste(self._scratch / f"paste-{next(self._numbers)}")
        paste.path.write_text(commands)
        paste.path.with_suffix(".failures").touch()
        self._shell.stdin.write(
            f"_paste='{paste.path}'\n"
            'source "$_paste" < /dev/null > "$_paste.out" 2> "$_paste.err"; echo done\n'
        )
        self._shell.stdin.flush()
        assert self._shell.stdout.readline() == "done\n", f"the shell ended: {paste.err}"
        return paste

    def close(self):
        try:
            self._shell.communicate(timeout=60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGKILL)
            self._shell.wait()
