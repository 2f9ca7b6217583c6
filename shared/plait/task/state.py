"""What outlives a step, and its form in a checkpoint.

A checkpoint is a magic line, a header, the plain fields, and then the `state_dict` of each object.
A restore must leave the program as an undisturbed run would have it, aliases included: a field that
the steps changed in place is restored in place, and one that they rebound is rebound.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np

from plait.errors import InputError, TransportError, UsageError
from plait.transport import values

_MAGIC = b"plait checkpoint\n"
FORMAT_VERSION = 1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class State(SimpleNamespace):
    """The fields given to `task.state`, as attributes."""


class DamagedCheckpointError(InputError):
    """A checkpoint cannot be read, or does not fit the algorithm."""


def _overwrite(target: Any, saved: Any) -> bool:
    """Give `target` the saved value in place, if it is of a kind that can take it."""
    if isinstance(target, np.ndarray) and isinstance(saved, np.ndarray):
        if (target.shape, target.dtype) != (saved.shape, saved.dtype):
            return False
        if target.flags.writeable:
            target[...] = saved
    elif isinstance(target, list) and isinstance(saved, list):
        target[:] = saved
    elif isinstance(target, dict) and isinstance(saved, dict):
        target.clear()
        target.update(saved)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = saved.bit_generator.state
    elif hasattr(target, "copy_") and getattr(saved, "shape", None) == target.shape:  # a tensor
        target.detach().copy_(saved)
    else:
        return False
    return True


class Keeper:
    """Saves and restores one task's state."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.state = State(**fields)
        self._anchors = {"given": dict(fields)}
        for name, value in self._plain().items():
            self._storing(name, values.check, value)

    def _plain(self) -> dict[str, Any]:
        return {n: v for n, v in vars(self.state).items() if not isinstance(v, Stateful)}

    def _objects(self) -> dict[str, Stateful]:
        return {n: v for n, v in vars(self.state).items() if isinstance(v, Stateful)}

    @staticmethod
    def _storing(name: str, write: Any, *arguments: Any) -> None:
        try:
            write(*arguments)
        except InputError as error:
            raise UsageError(
                f"state.{name}: {error}, or an object with state_dict and load_state_dict"
            ) from None

    def anchor_loop(self) -> None:
        """Note what each field is as the steps begin."""
        self._anchors["loop"] = dict(vars(self.state))

    def snapshot(self) -> dict[str, Any]:
        """The objects' states. Taking them may be collective, so it comes before any writing."""
        return {name: value.state_dict() for name, value in self._objects().items()}

    def save(self, sink: IO[bytes], step: int, snapshot: dict[str, Any]) -> None:
        plain = self._plain()
        first_names: dict[int, str] = {}
        header = {
            "format": FORMAT_VERSION,
            "step": step,
            "plain": {name: first_names.setdefault(id(v), name) for name, v in plain.items()},
            "objects": list(snapshot),
            "in_place": {
                moment: [name for name in plain if name in then and then[name] is plain[name]]
                for moment, then in self._anchors.items()
            },
        }
        sink.write(_MAGIC)
        values.dump(header, sink)
        for name in first_names.values():
            self._storing(name, values.dump, plain[name], sink)
        for name, saved in snapshot.items():
            self._storing(name, values.dump, saved, sink)

    def restore(self, source: IO[bytes]) -> int:
        """Restore the plain fields, and the objects too if the steps begin. Returns the step."""
        try:
            header = self._header(source)
            moment = "loop" if "loop" in self._anchors else "given"
            self._restore_plain(source, header["plain"], header["in_place"][moment])
            if moment == "loop":
                self._restore_objects(source, header["objects"])
        except TransportError as error:
            raise DamagedCheckpointError(f"the checkpoint cannot be read: {error}") from error
        return int(header["step"])

    @staticmethod
    def _header(source: IO[bytes]) -> Any:
        if source.read(len(_MAGIC)) != _MAGIC:
            raise DamagedCheckpointError("the checkpoint is not one of Plait's")
        header = values.load(source)
        if header["format"] > FORMAT_VERSION:
            raise DamagedCheckpointError(
                f"the checkpoint has format {header['format']}, which needs a newer Plait"
            )
        return header

    def _restore_plain(
        self, source: IO[bytes], first_names: dict[str, str], in_place: list[str]
    ) -> None:
        fields = vars(self.state)
        for name in self._plain().keys() - first_names.keys():
            del fields[name]
        for first in dict.fromkeys(first_names.values()):
            value = values.load(source)
            names = [name for name in first_names if first_names[name] == first]
            kept = next((name for name in names if name in in_place and name in fields), None)
            if kept is not None and _overwrite(fields[kept], value):
                value = fields[kept]
            fields.update(dict.fromkeys(names, value))

    def _restore_objects(self, source: IO[bytes], names: Iterable[str]) -> None:
        objects = self._objects()
        for name in names:
            if name not in objects:
                raise UsageError(
                    f"state.{name} is an object in the checkpoint, so set-up must put one there "
                    "to be restored in place"
                )
            objects[name].load_state_dict(values.load(source))
