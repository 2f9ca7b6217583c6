"""torch's `send` and `recv`, over a group's mailbox.

The sends to each rank have a thread, and the receives have one. So none waits for a collective, and
the order in which `isend` and `irecv` are started cannot cause a deadlock.
"""

from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from plait.collective import Group
from plait.collective.messages import Message, mailbox_of
from plait.errors import InputError, MismatchError
from plait.torch.operations import describe, fill, from_bytes, to_bytes
from plait.torch.work import Work, WorkQueue


class ReceiveWork(Work):
    """A receive that has been started."""

    def __init__(self, outcome: Future[Any], message: Future[Message], group: Group) -> None:
        super().__init__(outcome, group)
        self._message = message

    def source_rank(self) -> int:
        return self._message.result().sender

    _source_rank = source_rank


def _deliver(message: Message, target: Tensor) -> None:
    if message.label != describe(target):
        raise MismatchError(
            f"rank {message.sender} sent {message.label}, "
            f"for a tensor that holds {describe(target)}"
        )
    with torch.inference_mode(target.is_inference()):
        fill(target, from_bytes(message.data, target.dtype), message.sender)


class PointToPoint:
    """The sends and receives of one process group."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sends: dict[int, WorkQueue] = {}
        self._receives: WorkQueue | None = None

    def _check(self, tensor: Tensor, peer: int | None) -> None:
        if peer is not None and not 0 <= peer < self._group.size:
            raise InputError(f"a group of {self._group.size} ranks has no rank {peer}")
        if tensor.layout != torch.strided:
            raise InputError("send and recv take only dense tensors")

    def send(self, tensor: Tensor, receiver: int, tag: int) -> Work:
        self._check(tensor, receiver)
        mailbox = mailbox_of(self._group)
        if receiver not in self._sends:
            self._sends[receiver] = WorkQueue(self._group)

        def send() -> None:
            mailbox.send(receiver, tag, describe(tensor), to_bytes(tensor).data)

        return self._sends[receiver].submit(send, [tensor], [tensor])

    def receive(self, tensor: Tensor, sender: int | None, tag: int) -> Work:
        self._check(tensor, sender)
        mailbox = mailbox_of(self._group)
        message, outcome = mailbox.expect(sender, tag), Future[Any]()

        def finish(_: object) -> None:
            try:
                _deliver(message.result(), tensor)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result([tensor])

        message.add_done_callback(finish)
        self._receives = self._receives or WorkQueue(self._group)
        self._receives.submit(lambda: mailbox.read_until(message), [], None)
        return ReceiveWork(outcome, message, self._group)

    def close(self, error: BaseException | None) -> None:
        """Finish the sends, or after an error abort them. Give up receives that still wait."""
        while self._sends:
            self._sends.popitem()[1].close(error)
        receives, self._receives = self._receives, None
        if receives is not None:
            mailbox_of(self._group).cancel()
            receives.close(error)
