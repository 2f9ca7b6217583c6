"""The thread that tidies a producer's streams while its rank is busy with other things.

Only a producer may trim its streams, and it may make no further call for a long time.
"""

import itertools
import threading

from plait.collective.channels import Channels
from plait.errors import PlaitError, TransportError
from plait.tail.notices import Board
from plait.tail.producer import Producer

_PERIOD_SECONDS = 0.1
_SWEEPS_A_ROLL_CALL = 5


class Sweeper:
    """Runs until the group closes or fails."""

    def __init__(self, channels: Channels, board: Board, producer: Producer) -> None:
        self._channels, self._board, self._producer = channels, board, producer
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="plait-tail", daemon=True)
        self._thread.start()
        channels.on_close(self._close)

    def _run(self) -> None:
        for sweep in itertools.count(1):
            if self._is_closed.wait(_PERIOD_SECONDS):
                return
            try:
                self._channels.check()
            except Exception:
                return
            try:
                self._sweep(calls_roll=sweep % _SWEEPS_A_ROLL_CALL == 0)
            except PlaitError as error:
                self._channels.fail(error)

    def _sweep(self, *, calls_roll: bool) -> None:
        try:
            self._board.look(retry_seconds=0)
        except TransportError:
            return  # it may pass, and if not, the rank's next call reports it
        member, producer = self._channels.membership, self._producer
        if calls_roll:
            producer.gone = member.gone(range(member.size)).keys()
        # A put that is under way does the same work.
        if producer.lock.acquire(blocking=False):
            try:
                producer.tidy()
            finally:
                producer.lock.release()

    def _close(self) -> None:
        self._is_closed.set()
        self._thread.join()
