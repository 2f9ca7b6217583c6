"""Derived columns, each as the expression over stored columns that it stands for.

Derivations apply in order. A name means the latest column of that name, so `weight: weight / 1000`
replaces a stored column. Nothing here reads data or communicates.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from plait.errors import DataError, InputError
from plait.formula.expression import (
    MAX_HEIGHT,
    Call,
    Expression,
    Name,
    names_in,
    parse_expression,
)
from plait.readers.names import fold
from plait.spec.harmonising import Steps
from plait.spec.read import ColumnType
from plait.spec.strict import suggest

SITE = "site"
SITE_TYPE: dict[str, ColumnType] = {SITE: "text"}
_MAX_OPERATIONS = 20_000


class Derivations:
    """`names` are the derived columns. `where` starts a message about them."""

    def __init__(self, steps: Steps = (), where: str = "the dataset") -> None:
        self.steps, self._where = steps, where
        self.names = [name for name, _ in steps]
        self._written: dict[str, Expression] = {}
        self._expanded: dict[str, Expression] = {}
        self._sizes: dict[str, int] = {}
        for name, source in steps:
            self._define(name, source)

    def __contains__(self, name: str) -> bool:
        return bool(self._expanded) and fold(name) in self._expanded

    def place(self, name: str) -> str:
        """The start of a message about a derivation."""
        return f"{self._where}, `derive` of {name!r}"

    def expand(self, expression: Expression) -> Expression:
        """The expression over stored columns alone. It must not have been expanded before."""
        if not self._expanded:
            return expression
        if self._size(expression) > _MAX_OPERATIONS:
            raise InputError(f"with its derived columns, it has over {_MAX_OPERATIONS:,} terms")
        expanded = self._substitute(expression)
        if isinstance(expanded, Call) and expanded.height > MAX_HEIGHT:
            raise InputError(f"with its derived columns, it chains over {MAX_HEIGHT} operations")
        return expanded

    def inputs(self, name: str) -> list[str]:
        """The stored columns that a column is made from. A stored one is its own input."""
        return list(dict.fromkeys(names_in(self.expand(Name(name)))))

    def check(self, is_stored: Callable[[str], bool], stored: Sequence[str]) -> None:
        """Refuse a derivation that needs a column which does not exist by then."""
        for at, name in enumerate(self.names):
            earlier = set(map(fold, self.names[:at]))
            if fold(name) == SITE and not is_stored(name):
                raise InputError(f"{self.place(name)}: that name is kept for a row's site")
            if sum(fold(other) == fold(name) for other in stored) > 1:
                raise DataError(f"{self.place(name)}: several columns have that name; rename one")
            for used in names_in(self._written[fold(name)]):
                if fold(used) in earlier or used == SITE or is_stored(used):
                    continue
                if circle := self._path(used, name, set()):
                    problem = f"it is circular ({' -> '.join([name, *circle])})"
                elif used in self:
                    problem = f"{used!r} is derived further down; put that first"
                else:
                    problem = f"no column {used!r}; {suggest(used, [*stored, *self.names[:at]])}"
                raise DataError(f"{self.place(name)}: {problem}")

    def needed_for(self, expressions: Iterable[Expression]) -> Steps:
        """The derivations that some expressions use, directly or not."""
        if not self.steps:
            return ()
        wanted = {fold(name) for expression in expressions for name in names_in(expression)}
        needed = []
        for name, source in reversed(self.steps):
            if fold(name) in wanted:
                needed.append((name, source))
                wanted.remove(fold(name))
                wanted.update(map(fold, names_in(self._written[fold(name)])))
        return tuple(reversed(needed))

    def for_table(
        self, has: Callable[[str], bool], own: "Derivations | None" = None
    ) -> "Derivations":
        """A model's derivations, for a table that may hold some of their results already.

        The table's `own` derivation of a name comes first. A stored column of that name is used
        only if the table lacks what it is derived from.
        """
        own, result = own or Derivations(), Derivations(where=self._where)
        for key in own._expanded.keys() - self._expanded.keys():
            result._adopt(key, own)
        available: set[str] = set()
        for name, source in self.steps:
            used = names_in(self._written[fold(name)])
            is_possible = all(n == SITE or fold(n) in available or has(n) for n in used)
            if name in own:
                result._adopt(fold(name), own)
            elif is_possible or not has(name):
                result._define(name, source)
            if is_possible:
                available.add(fold(name))
        return result

    def _define(self, name: str, source: str) -> None:
        try:
            written = parse_expression(source)
            expanded, size = self.expand(written), self._size(written)
        except InputError as error:
            raise InputError(f"{self.place(name)}: {error}") from None
        key = fold(name)
        self._written[key], self._expanded[key], self._sizes[key] = written, expanded, size

    def _adopt(self, key: str, other: "Derivations") -> None:
        self._expanded[key], self._sizes[key] = other._expanded[key], other._sizes[key]

    def _size(self, expression: Expression) -> int:
        """Each derivation can double it, so it is worked out before anything is expanded."""
        if isinstance(expression, Call):
            return 1 + sum(map(self._size, expression.arguments))
        return self._sizes.get(fold(expression.name), 1) if isinstance(expression, Name) else 1

    def _substitute(self, expression: Expression) -> Expression:
        if isinstance(expression, Name):
            return self._expanded.get(fold(expression.name), expression)
        if not isinstance(expression, Call):
            return expression
        arguments = tuple(map(self._substitute, expression.arguments))
        height = 1 + max((a.height for a in arguments if isinstance(a, Call)), default=0)
        return replace(expression, arguments=arguments, height=height)

    def _path(self, start: str, goal: str, seen: set[str]) -> list[str]:
        """Derived columns from `start` to `goal`, each of which uses the next."""
        if fold(start) == fold(goal):
            return [start]
        if start not in self or fold(start) in seen or len(seen) > MAX_HEIGHT:
            return []
        seen.add(fold(start))
        paths = (self._path(used, goal, seen) for used in names_in(self._written[fold(start)]))
        return next(([start, *path] for path in paths if path), [])
