"""Fills Numba's cache while a worker is idle, so that its first job on a graph need not compile.

The compiler is a process of its own, so the worker stays small and starts at once. A low priority
is not enough to keep it out of a task's way, since Linux shares the processor among sessions and
containers first. So a task ends it, and it later goes on from the loops that it had finished.
"""

import fcntl
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A throwaway worker is often gone by then, and has spent nothing on loops that it never ran.
IDLE_SECONDS = 5.0
_LOOK_SECONDS = 0.02


@contextmanager
def precompiling(idle_seconds: Callable[[], float]) -> Iterator[None]:
    """Compile whenever the worker has been idle for a while, until that is done or the block ends.

    If it fails, jobs compile as they go.
    """
    ended = threading.Event()

    def runs_to_its_end() -> bool:
        command = [sys.executable, "-P", "-m", __name__]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as compiler:
            while idle_seconds() > IDLE_SECONDS and not ended.wait(_LOOK_SECONDS):
                if compiler.poll() is not None:
                    return True
            compiler.kill()
        return False

    def supervise() -> None:
        while not ended.wait(max(IDLE_SECONDS - idle_seconds(), _LOOK_SECONDS)):
            if idle_seconds() > IDLE_SECONDS and runs_to_its_end():
                return

    thread = threading.Thread(target=supervise, name="precompile", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def main() -> None:
    os.nice(19)
    # Workers that share an installation take turns, so the later ones find the work done.
    with Path(__file__).open("rb") as turn:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(turn, fcntl.LOCK_EX)
        from plait.algorithms.graph_embedding.kernel import warm_up

        warm_up()


if __name__ == "__main__":
    main()
