"""The process from which tasks are forked, so that each starts in milliseconds.

It imports the libraries but never uses them: a child forked after a Polars query or a PyTorch
operation hangs. It starts no thread of its own. Importing Polars starts a few for housekeeping,
which a task does without. When the worker goes, the fork server kills the tasks and ends.

Each request from the worker holds a task's number and a signal to send to that task. A request
that carries a socket starts the task instead.
"""

import gc

from plait_worker import preload

if __name__ == "__main__":
    gc.disable()  # Imports create many objects and little garbage.
    preload.skip_httpx_cli()

import logging
import os
import select
import signal
import socket
import sys
import traceback
import warnings
from contextlib import suppress
from typing import NoReturn

from plait.api.schemas import AlgorithmInfo
from plait.task import Algorithm, load_algorithms
from plait_worker.launcher import REQUEST
from plait_worker.messages import InstalledAlgorithms, TaskUpdate, to_line
from plait_worker.task import process


class _ForkServer:
    def __init__(self, control: socket.socket, algorithms: dict[str, Algorithm]) -> None:
        self._control = control
        self._algorithms = algorithms
        self._children: dict[int, tuple[int, socket.socket]] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        try:
            while True:
                ready, _, _ = select.select([self._control, self._wakeup_reader], [], [])
                if self._wakeup_reader in ready:
                    self._wakeup_reader.recv(4096)
                    self._reap()
                if self._control in ready and not self._serve_request():
                    return
        finally:
            for pid in self._children:
                os.kill(pid, signal.SIGKILL)
            for pid in self._children:
                os.waitpid(pid, 0)

    def _serve_request(self) -> bool:
        request, descriptors, _, _ = socket.recv_fds(self._control, REQUEST.size, 1)
        if not request:
            return False
        number, signal_number = REQUEST.unpack(request)
        if descriptors:
            channel = socket.socket(fileno=descriptors[0])
            if (pid := os.fork()) == 0:
                self._become_task(channel)
            self._children[pid] = (number, channel)
            return True
        # A child is listed until it is reaped, so its pid cannot have gone to another process.
        for pid, (known, _) in self._children.items():
            if known == number:
                os.kill(pid, signal_number)
        return True

    def _become_task(self, channel: socket.socket) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            siblings = [sibling for _, sibling in self._children.values()]
            for inherited in (self._control, self._wakeup_reader, self._wakeup_writer, *siblings):
                inherited.close()
            process.run(channel, self._algorithms)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._children):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                _, channel = self._children.pop(pid)
                with channel, suppress(OSError):
                    # The newline ends any message that the dead task left unfinished.
                    channel.sendall(
                        b"\n" + to_line(TaskUpdate(exit_code=os.waitstatus_to_exitcode(status)))
                    )


def main() -> None:
    # Ctrl-C reaches the whole process group. Only the worker should act on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)
    algorithms = load_algorithms(only=sys.argv[2])
    process.warm_up(algorithms)
    gc.freeze()
    gc.enable()
    infos = [
        AlgorithmInfo(
            name=name,
            version=found.version,
            summary=found.summary,
            params=found.schema,
            builtin=found.builtin,
        )
        for name, found in algorithms.items()
    ]
    with (
        preload.become_fork_servers(socket.socket(fileno=int(sys.argv[1]))) as control,
        suppress(ConnectionError),
    ):
        control.sendall(to_line(InstalledAlgorithms(algorithms=infos)))
        _ForkServer(control, algorithms).run()
    os._exit(0)  # Unloading the libraries would delay the worker's exit.


if __name__ == "__main__":
    main()
