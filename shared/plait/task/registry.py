"""Algorithms, and finding the installed ones. A job names an algorithm; code never travels."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from plait.errors import InputError
from plait.spec.strict import StrictModel, explain, suggest

if TYPE_CHECKING:
    from plait.task.task import Task

ENTRY_POINT_GROUP = "plait.algorithms"

Function = Callable[["Task", Any], Mapping[str, Any] | None]
Discloses = str | Callable[[Any], str | None] | None
Secure = bool | Callable[[Any], bool] | None

_log = logging.getLogger(__name__)


class NoParams(StrictModel):
    """This algorithm takes no parameters."""


@dataclass(frozen=True)
class Algorithm:
    """A function that every task of a job runs, with what the cluster must know about it."""

    name: str
    function: Function
    params: type[BaseModel]
    version: str
    predict: Callable[..., Any] | None
    discloses: Discloses
    secure: Secure = None

    def __call__(self, task: "Task", params: Any) -> Mapping[str, Any] | None:
        return self.function(task, params)

    @property
    def builtin(self) -> bool:
        return self.function.__module__.startswith("plait.algorithms.")

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @property
    def schema(self) -> dict[str, Any]:
        """The params as JSON Schema."""
        return {"additionalProperties": self._allows_unknown} | self.params.model_json_schema()

    @property
    def _allows_unknown(self) -> bool:
        # Pydantic's default is to ignore them, and then a misspelt parameter changes the answer.
        return self.params.model_config.get("extra") == "allow"

    def parse(self, params: Mapping[str, Any]) -> BaseModel:
        known = [field.alias or name for name, field in self.params.model_fields.items()]
        for name in params:
            if name not in known and not self._allows_unknown:
                raise InputError(f"{self.name}: unknown parameter {name!r}; {suggest(name, known)}")
        try:
            return self.params.model_validate(dict(params))
        except ValidationError as error:
            raise InputError(f"{self.name}: {explain(error)}") from None


def algorithm(
    name: str,
    *,
    params: type[BaseModel] = NoParams,
    version: str = "1",
    predict: Callable[..., Any] | None = None,
    discloses: Discloses = None,
    secure: Secure = None,
) -> Callable[[Function], Algorithm]:
    """Make `function(task, params)` an algorithm.

    Raise `version` when results or the state change; a job runs on one version throughout.
    `discloses` names any values of single rows that the algorithm sends out, for the sites'
    policies to judge. `secure` says whether it sends nothing but sums and declared reveals, so that
    the policies may judge pooled counts. Either may be a function of the params.
    """
    return lambda function: Algorithm(name, function, params, version, predict, discloses, secure)


def load_algorithms(only: str | None = None) -> dict[str, Algorithm]:
    """The installed algorithms by name. A broken package is logged and costs only its own.

    If `only` can be loaded from an entry point of its name, the others are not imported.
    """
    if only and only in (found := _load(entry_points(group=ENTRY_POINT_GROUP, name=only))):
        return found
    return _load(entry_points(group=ENTRY_POINT_GROUP))


def _load(points: Iterable[EntryPoint]) -> dict[str, Algorithm]:
    found: dict[str, Algorithm] = {}
    # Plait's own come first, so that no other package takes a built-in name.
    for point in sorted(points, key=lambda p: (not p.module.startswith("plait."), p.name)):
        try:
            loaded = point.load()
            if not isinstance(loaded, Algorithm):
                raise TypeError("it is not decorated with @plait.algorithm")
            if found.get(loaded.name, loaded) is not loaded:
                raise TypeError(f"another package already has an algorithm {loaded.name!r}")
            _ = loaded.schema
        except Exception as error:
            _log.warning("cannot load algorithm %s from %s: %r", point.name, point.value, error)
        else:
            found[loaded.name] = loaded
    return found
