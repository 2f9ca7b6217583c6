"""Fills Numba's cache in the background, so that a worker's first job need not compile.

It is a process of its own at the lowest priority, so the worker stays small and starts at once.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A throwaway worker is often gone by then, and has spent nothing on loops that it never ran.
_DELAY_SECONDS = 5.0


@contextmanager
def precompiling(delay: float = _DELAY_SECONDS) -> Iterator[None]:
    """Compile after `delay`, unless the block has ended. If it fails, jobs compile as they go."""
    started: list[subprocess.Popen[bytes]] = []

    def start() -> None:
        command = [sys.executable, "-P", "-m", __name__]
        started.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))

    timer = threading.Timer(delay, start)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for process in started:
            process.kill()
            process.wait()


def main() -> None:
    os.nice(19)
    from plait.algorithms.graph_embedding.kernel import warm_up

    warm_up()


if __name__ == "__main__":
    main()
