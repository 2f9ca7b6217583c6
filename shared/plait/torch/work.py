"""Runs a group's collectives in order on a separate thread, so they overlap the backward pass.

A future's callbacks run on that thread too. Some callbacks, such as PowerSGD's, start a collective
and wait for it. A collective started on that thread therefore runs at once, ahead of the queue. So
a chain of callbacks finishes before the next queued call, in the same order on every rank.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait.collective import Group
from plait.errors import GroupTimeoutError, MismatchError, UsageError


class Work(dist.Work):
    """torch's handle on a collective that has been started."""

    def __init__(self, outcome: futures.Future[Any], group: Group) -> None:
        super().__init__()
        self._outcome, self._group = outcome, group
        self.was_awaited = False

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        seconds, self.was_awaited = timeout.total_seconds(), True
        try:
            self._outcome.result(seconds if seconds > 0 else None)
        except TimeoutError:
            message = f"a collective of group {self._group.name!r} did not end within {seconds:g} s"
            raise GroupTimeoutError(message, self._group.waiting_for) from None
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        self.was_awaited = True
        ended: torch.futures.Future[None] = torch.futures.Future()
        # DDP would take an error given to `set_exception` for a result. One that a callback raises
        # marks the future as failed.
        future: torch.futures.Future[Any] = ended.then(lambda _: self._outcome.result())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> Any:
        return self._outcome.result()


class WorkQueue:
    """The calls of one rank that have yet to run."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="plait-torch", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], object], inputs: Sequence[Tensor], result: Any) -> Work:
        """Run `call` once the devices have computed `inputs`. It fills in `result`."""
        outcome: futures.Future[Any] = futures.Future()
        devices = {tensor.device for tensor in inputs if tensor.is_cuda}
        computed = [torch.cuda.current_stream(device).record_event() for device in devices]
        is_inference = torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                for event in computed:
                    event.synchronize()
                with torch.inference_mode(is_inference), torch.no_grad():
                    call()
            except Exception as error:
                # After any other error this rank may be a call behind, and the others would wait.
                if not isinstance(error, MismatchError):
                    self._group.channels.fail(error)
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        if threading.current_thread() is self._thread:
            run()
        else:
            with self._lock:
                if self._is_closed:
                    raise UsageError(f"the process group of {self._group.name!r} is shut down")
                self._calls.put(run)
        return Work(outcome, self._group)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # it holds the tensors

    def close(self, error: BaseException | None) -> None:
        """Finish the queued calls or, after an error, abort them."""
        with self._lock:
            self._is_closed = True
            self._calls.put(None)
        if error is not None:
            self._group.channels.fail(error)
        self._thread.join()
