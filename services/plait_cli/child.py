"""A service of the local cluster, as a child process that cannot outlive the command.

A child has a session of its own, so Ctrl-C reaches only the command, which then stops its children
in order. If the command is killed outright, its children notice, clean up and exit.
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
from multiprocessing.connection import Connection, wait
from pathlib import Path

from plait.errors import PlaitError
from plait_cli.logs import LogLevel, start_logging

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# A forked child need not import again what the command has. On macOS forking is not safe.
_PROCESSES = (
    multiprocessing.get_context("fork")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)

Serve = Callable[[Callable[..., None]], None]
"""Runs a service until SIGTERM, and calls its argument once the service is ready."""


@contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """Hold back the signals that stop the command, until the block is done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class ServiceProcess:
    """Runs `serve` in a new process, which keeps its temporary files in `scratch`."""

    def __init__(self, name: str, serve: Serve, scratch: Path, log_level: LogLevel) -> None:
        self.name = name
        self.status, sender = _PROCESSES.Pipe(duplex=False)
        arguments = (name, serve, sender, scratch, log_level)
        self._process = _PROCESSES.Process(target=_main, args=arguments)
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
        self.status.close()


def next_ready(services: Sequence[ServiceProcess]) -> ServiceProcess:
    """Wait for a service to be ready, and return it. Raises `PlaitError` if one has stopped."""
    readable = wait([service.status for service in services])
    service = next(service for service in services if service.status in readable)
    try:
        error = service.status.recv_bytes().decode()
    except EOFError:
        error = "it ended unexpectedly"
    if error:
        raise PlaitError(f"{service.name}: {error}")
    return service


def _main(name: str, serve: Serve, status: Connection, scratch: Path, log_level: LogLevel) -> None:
    """Run the service. It sends an empty message on `status` once ready, and any error's text."""
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # The command's stdout is for its result, whatever an algorithm prints.
    os.dup2(2, 1)
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    start_logging(name, log_level)
    threading.Thread(target=_stop_with_parent, args=(scratch,), daemon=True).start()

    def on_ready(*_: object) -> None:
        gc.freeze()
        gc.enable()
        status.send_bytes(b"")

    gc.disable()  # Start-up is mostly imports, which create many objects and little garbage.
    try:
        serve(on_ready)
    except (PlaitError, OSError) as error:
        with suppress(OSError):
            status.send_bytes((str(error) or repr(error)).encode(errors="replace"))


def _stop_with_parent(scratch: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
