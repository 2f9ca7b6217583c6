"""The state that lasts from step to step, and its form in a checkpoint.

A checkpoint is a magic line, a header, the plain fields, and then the `state_dict` of each object.
A restore must leave the program as an undisturbed run would have it, aliases included: a value that
the steps changed in place is restored in place, and one that they rebound is rebound. That holds
for a field, and for whatever lies within its lists, tuples and dicts.
"""

from collections.abc import Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np

from plait.errors import InputError, TransportError, UsageError
from plait.transport import values

_MAGIC = b"plait checkpoint\n"
FORMAT_VERSION = 1

# A field's name, and then the keys and indices that lead to a value within it.
Path = tuple[Any, ...]


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class State(SimpleNamespace):
    """The fields given to `task.state`, as attributes."""


class DamagedCheckpointError(InputError):
    """A checkpoint cannot be read, or does not fit the algorithm."""


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _changeable(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything within `value` that a step could change in place."""
    for key, item in _items(value).items():
        if not isinstance(item, int | float | str | bytes | np.generic | None):
            yield (*path, key), item
            yield from _changeable(item, (*path, key))


def _is_at(value: Any, path: Path, wanted: Any) -> bool:
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list | tuple) and key in range(len(value)):
            value = value[key]
        else:
            return False
    return value is wanted


def _restored(current: Any, saved: Any, path: Path, in_place: Collection[Path]) -> Any:
    """`saved`, but made of the objects of `current` wherever the steps had kept those."""
    items = dict(_items(saved))
    if shared := [(key, item) for key, item in _items(current).items() if key in items]:
        for key, item in shared:
            items[key] = _restored(item, items[key], (*path, key), in_place)
        saved = items if isinstance(saved, dict) else type(saved)(items.values())
    return current if path in in_place and _overwrite(current, saved) else saved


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


class StateSaver:
    """Saves and restores one task's state."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.state = State(**fields)
        self._initial = {"given": dict(_changeable(self._plain()))}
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

    def mark_loop_start(self) -> None:
        """Note which objects make up the state as the steps begin, to restore those in place."""
        self._initial["loop"] = dict(_changeable(self._plain()))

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
                moment: [path for path, value in then.items() if _is_at(plain, path, value)]
                for moment, then in self._initial.items()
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
            moment = "loop" if "loop" in self._initial else "given"
            # A bare name is the path of a whole field.
            paths = {(p,) if isinstance(p, str) else p for p in header["in_place"][moment]}
            self._restore_plain(source, header["plain"], paths)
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
        self, source: IO[bytes], first_names: dict[str, str], in_place: Collection[Path]
    ) -> None:
        fields = vars(self.state)
        for name in self._plain().keys() - first_names.keys():
            del fields[name]
        for first in dict.fromkeys(first_names.values()):
            value = values.load(source)
            names = [name for name in first_names if first_names[name] == first]
            if held := [name for name in names if name in fields]:
                kept = next((name for name in held if (name,) in in_place), held[0])
                value = _restored(fields[kept], value, (kept,), in_place)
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
