"""A service of the local cluster, as a child process that cannot outlive the command.

A child has a session of its own, so Ctrl-C reaches only the command, which then stops its children
in order. If the command is killed outright, its children see that and clear up in its place.
"""

import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from plait.errors import PlaitError
from plait_cli.logs import LogLevel, start_logging

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# A fork shares the imports that the command has already paid for. On macOS it is not safe.
_PROCESSES = (
    multiprocessing.get_context("fork")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)

Serve = Callable[[Callable[..., None]], None]
"""Runs a service until SIGTERM, and calls its argument once the service is ready."""


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back the signals that stop the command, until the block is done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(frozen=True)
class Surroundings:
    """What all the children share. Their temporary files go in `scratch`."""

    scratch: Path
    log_level: LogLevel


class Child:
    """Starts `serve` at once."""

    def __init__(self, name: str, serve: Serve, surroundings: Surroundings) -> None:
        self.name = name
        self._news, sender = _PROCESSES.Pipe(duplex=False)
        self._process = _PROCESSES.Process(target=_main, args=(name, serve, sender, surroundings))
        with sender:
            self._process.start()

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def end(self, grace: float) -> None:
        """Wait up to `grace` seconds, then kill the service and whatever it started."""
        wait([self._process.sentinel], grace)
        assert self._process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._news.close()

    def fileno(self) -> int:
        return self._news.fileno()

    def hear(self) -> None:
        """Take the child's next news: that it is ready, or else why it stopped."""
        try:
            trouble = self._news.recv_bytes().decode()
        except EOFError:
            trouble = "it ended unexpectedly"
        if trouble:
            raise PlaitError(f"{self.name}: {trouble}")


def next_news(children: Sequence[Child]) -> Child:
    """Wait for a child to be ready, and return it. Raises `PlaitError` if one has stopped."""
    by_descriptor = {child.fileno(): child for child in children}
    first = wait(list(by_descriptor))[0]
    assert isinstance(first, int)
    by_descriptor[first].hear()
    return by_descriptor[first]


def _main(name: str, serve: Serve, news: Connection, surroundings: Surroundings) -> None:
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # The command's stdout is for its result, whatever an algorithm prints.
    os.dup2(2, 1)
    tempfile.tempdir = os.environ["TMPDIR"] = str(surroundings.scratch)
    start_logging(name, surroundings.log_level)
    threading.Thread(target=_stop_with_parent, args=(surroundings,), daemon=True).start()

    def on_ready(*_: object) -> None:
        gc.freeze()
        gc.enable()
        news.send_bytes(b"")

    gc.disable()  # Starting is importing, which makes many objects and next to no garbage.
    try:
        serve(on_ready)
    except (PlaitError, OSError) as error:
        with suppress(OSError):
            news.send_bytes((str(error) or repr(error)).encode(errors="replace"))


def _stop_with_parent(surroundings: Surroundings) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(surroundings.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
