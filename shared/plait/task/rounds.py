"""The loop of a job that trains one shared model in rounds.

Its checkpoint has three kinds of file. Rank 0 stores the `model`, which users may fetch, and the
rest of the `shared` state. Each rank stores its `own` state, which only its site can read. No
shared file belongs to a rank, so a resumed job may have other sites.

An `own` file also holds a digest of the shared state. That is how a site knows that the hub gives
back what the ranks stored.
"""

import hashlib
from collections.abc import Iterator
from typing import IO, Any, Protocol, cast

from plait.errors import InputError, SecurityError, TransportError, UsageError
from plait.federation.pooling.gate import Gate
from plait.policy import OPEN
from plait.task.host import RoundCheckpoint, RoundFile
from plait.task.state import DamagedCheckpointError
from plait.task.task import Task
from plait.transport import values


class Training(Protocol):
    """What the rounds change."""

    def write_model(self, sink: IO[bytes]) -> None: ...
    def model_state(self) -> Any:
        """The values that `write_model` writes."""

    def shared_state(self) -> Any: ...
    def own_state(self) -> Any:
        """None if the site keeps nothing from round to round."""

    def restore(self, model: IO[bytes], shared: Any, own: Any) -> None: ...


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update


def digest_of(value: Any) -> bytes:
    """A SHA-256 of plain values, arrays and tensors."""
    values.dump(value, cast(IO[bytes], sink := _Digest()))
    return sink.hash.digest()


class Rounds:
    """Takes the place of `task.state` and `task.steps`.

    `gate` is the dataset's, or one without rules if the job has no data.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._host = task, task._host
        self.has_data = task._data is not None
        self.gate = task.data.gate if self.has_data else Gate(task.group, "", OPEN)
        self.who = f"site {self.gate.site!r}" if self.has_data else f"rank {task.rank}"
        self.done = 0

    def saved(self, file: RoundFile) -> Any:
        """The content of the checkpoint's `shared` or `own` file, or None if there is none."""
        if (stored := self._host.read_round(file)) is None:
            return None
        try:
            with stored as source:
                return values.load(source)
        except TransportError as error:
            raise DamagedCheckpointError(f"the checkpoint cannot be read: {error}") from error

    def restore(self, training: Training) -> list[str] | None:
        """Collective. Returns the sites that lost their own state, or None at a first start."""
        if self._task._saver is not None or self._task._has_steps:
            raise UsageError(
                "federate() takes the place of task.state() and task.steps(); "
                "give it what must survive a failure as `keep`"
            )
        self._task._has_steps = True
        if (shared := self.saved("shared")) is None:
            return None
        own, model = self.saved("own"), self._host.read_round("model")
        assert model is not None
        with model as source:
            training.restore(source, shared["state"], own and own["state"])
        self.done = shared["round"]
        digest = digest_of([shared, training.model_state()])
        if own is not None and own["digest"] != digest:
            raise SecurityError(f"the checkpoint's model is not the one that {self.who} stored")
        has_lost = own is None and self._host.was_in_checkpoint()
        told = self.gate.reveal(
            "a digest of the checkpoint", [digest, own is not None, has_lost and self.who]
        )
        if any(other != digest for other, _, _ in told):
            raise SecurityError("the sites were given different checkpoints")
        if self._host.has_site_key() and not any(has_own for _, has_own, _ in told):
            raise SecurityError("no site was given its own checkpoint, so the model may be forged")
        return list(dict.fromkeys(who for _, _, who in told if who))

    def run(self, count: int, training: Training, model_name: str) -> Iterator[int]:
        """Count the rounds that are left. Unlike steps, the last is followed by a checkpoint."""
        if count < self.done:
            raise InputError(f"`rounds` is {count}, but the job has done {self.done} already")

        def save(step: int, is_last: bool = False) -> None:
            shared = {"round": step, "state": training.shared_state()}
            own = {"digest": digest_of([shared, training.model_state()])}
            state = training.own_state()
            files = RoundCheckpoint(
                own=lambda sink: values.dump(own | {"state": state}, sink),
                is_secret=state is not None,
                model=training.write_model,
                model_name=model_name,
                shared=lambda sink: values.dump(shared, sink),
            )
            self._host.write_round(step, files, is_last=is_last)

        yield from self._task._count(self.done, count, save)
        if count > self.done:
            save(count, is_last=True)
