"""A segment of memory that the ranks on one host share, and how they get it.

Each rank has a *slot* in each of two sets. It writes its slot in one set while it reads the others'
in the other, and `swap` exchanges the sets once all ranks have called it. For that each rank takes
a *ticket* from a semaphore, which has one too few. The rank that gets none is the last: it puts the
tickets back and wakes the others. All of this uses eventfds, whose system calls also order a rank's
reads after the others' writes, on any processor.

The segment is a file without a name, so the kernel frees it when the last rank ends, however that
comes about. Rank 0 makes it, and passes it over a Unix socket to processes of its own user.
"""

import hashlib
import mmap
import os
import secrets
import select
import socket
import struct
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic

from plait.background import in_background
from plait.errors import UsageError

FOLDER = "/dev/shm"
MAX_RANKS = 64
HEAD_BYTES = 4096
"""A slot is this much longer than a power of two, to hold an all-reduce's post beside its terms."""
# With slots of half this size, a large all-reduce on 4 ranks takes 1.7 times as long on some CPUs.
_MAX_SLOT_BYTES, _MAX_SET_BYTES = 2 << 20, 8 << 20
_SPIN_SECONDS, _TICK_SECONDS, _HANDOVER_SECONDS = 0.001, 0.1, 5.0
_CREDENTIALS = struct.Struct("iII")


def host_id(*labels: object) -> bytes | None:
    """A digest that is equal for one user's processes that can reach each other's Unix sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = Path("/proc/thread-self/ns/net").stat().st_ino
    except OSError:  # not Linux
        return None
    return hashlib.sha256(ascii((boot, network, os.geteuid(), labels)).encode()).digest()[:16]


def slot_bytes(size: int) -> int:
    return HEAD_BYTES + min(_MAX_SLOT_BYTES, _MAX_SET_BYTES >> (size - 1).bit_length())


def _segment_bytes(size: int) -> int:
    return 2 * size * slot_bytes(size) + 8 * size


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _hand_out(listener: socket.socket, descriptors: Sequence[int]) -> None:
    with suppress(OSError):  # The listener has been shut down.
        while True:
            with listener.accept()[0] as connection, suppress(OSError):
                if _is_own_user(connection):
                    socket.send_fds(connection, [b"."], descriptors)


@contextmanager
def new_segment(size: int) -> Iterator[str]:
    """Make a segment, and yield the address at which `Segment` can fetch it meanwhile."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=FOLDER))
        # Without this, a lack of room would show only later, as a SIGBUS.
        os.posix_fallocate(file.fileno(), 0, _segment_bytes(size))
        descriptors = [file.fileno()]
        tickets = (size - 1, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
        for count, flags in [*[(0, 0)] * size, tickets]:
            descriptors.append(os.eventfd(count, flags | os.EFD_CLOEXEC))
            stack.callback(os.close, descriptors[-1])
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        address = secrets.token_hex(16)
        listener.bind(f"\0plait-{address}")
        listener.listen(size)
        stack.callback(in_background(lambda: _hand_out(listener, descriptors)).result)
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        yield address


def _fetch(address: str, size: int) -> tuple[mmap.mmap, list[int]]:
    with socket.socket(socket.AF_UNIX) as connection, ExitStack() as on_error:
        connection.settimeout(_HANDOVER_SECONDS)
        connection.connect(f"\0plait-{address}")
        if not _is_own_user(connection):
            raise PermissionError("the segment belongs to another user")
        descriptors = socket.recv_fds(connection, 1, size + 2)[1]
        for descriptor in descriptors:
            on_error.callback(os.close, descriptor)
            os.set_inheritable(descriptor, False)
        if len(descriptors) != size + 2:
            raise OSError("the segment was not handed over")
        memory = mmap.mmap(descriptors[0], _segment_bytes(size))
        on_error.pop_all()
    os.close(descriptors[0])
    return memory, descriptors[1:]


class Segment:
    """One rank's view. It writes `own`, and reads `slots`, which the ranks wrote before the swap.

    `on_idle` is called while it waits, with the late ranks and the seconds of silence.
    """

    def __init__(
        self, address: str, rank: int, size: int, on_idle: Callable[[Collection[int], float], None]
    ) -> None:
        mapping, self._events = _fetch(address, size)
        self._rank, self._on_idle = rank, on_idle
        self.slot_bytes = step = slot_bytes(size)
        memory = memoryview(mapping)
        slots = [memory[at * step : (at + 1) * step] for at in range(2 * size)]
        self._sets = [slots[:size], slots[size:]]
        self._swaps_by_rank = memory[2 * size * step :].cast("q")
        self.own, self.slots = self._sets[0][rank], self._sets[1]
        self._swaps = 0
        self._others_events = [self._events[other] for other in range(size) if other != rank]
        self._tickets = self._events[size]
        self._poll = select.poll()
        self._poll.register(self._events[rank], select.POLLIN)
        self._lock = threading.RLock()

    def swap(self) -> None:
        """Wait for all ranks."""
        with self._lock:
            if not self._events:
                raise UsageError("the group is closed")
            try:
                has_ticket = os.eventfd_read(self._tickets)
            except BlockingIOError:
                has_ticket = False
                os.eventfd_write(self._tickets, len(self._others_events))
                for event in self._others_events:
                    os.eventfd_write(event, 1)
            self._swaps_by_rank[self._rank] = self._swaps = self._swaps + 1
            if has_ticket:
                self._wait()
            turn = self._swaps % 2
            self.own, self.slots = self._sets[turn][self._rank], self._sets[1 - turn]

    def _wait(self) -> None:
        # The others are usually about to come, and waking a sleeper takes longer than that.
        deadline = monotonic() + _SPIN_SECONDS
        while not self._poll.poll(0) and monotonic() < deadline:
            os.sched_yield()
        silent, was_late = 0.0, None
        while not self._poll.poll(1000 * _TICK_SECONDS):
            late = [rank for rank, swaps in enumerate(self._swaps_by_rank) if swaps < self._swaps]
            if was_late not in (None, late):  # A rank has come, which ends the silence.
                silent = 0.0
            began, was_late = monotonic(), late
            if late:
                self._on_idle(late, silent + _TICK_SECONDS)
            silent += _TICK_SECONDS + monotonic() - began
        os.eventfd_read(self._events[self._rank])

    def close(self) -> None:
        """Safe from any thread. The memory is unmapped once nothing refers to it."""
        with self._lock:
            while self._events:
                os.close(self._events.pop())
            self.own = self._swaps_by_rank = memoryview(bytearray(self.slot_bytes))
            self.slots, self._sets = [self.own] * len(self.slots), []
