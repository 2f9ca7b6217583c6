"""The agreed columns together with those that the dataset derives, as an algorithm sees them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.errors import DataError, InputError
from plait.federation.harmonise.derivations import SITE, SITE_TYPE, Derivations
from plait.federation.pooling.gate import Gate
from plait.federation.schema.columns import Columns
from plait.formula.evaluate import type_of
from plait.formula.expression import Expression, Name, names_in
from plait.formula.terms import Variable
from plait.readers import ColumnType, Source
from plait.readers.names import fold, tidy
from plait.spec.harmonising import Harmonising
from plait.spec.part import Axis
from plait.spec.strict import suggest


class DerivedColumns(Columns):
    """Members that read cells know only the stored columns. `expand` leads to those."""

    def __init__(self, gate: Gate, source: Source, axis: Axis, harmonising: Harmonising) -> None:
        super().__init__(gate, source, axis, harmonising)
        self._derivations = Derivations(harmonising.dataset_derive)
        self._spellings: dict[str, str] | None = None
        self._listed: list[str] | None = None

    @property
    def derivations(self) -> Derivations:
        """The dataset's, checked against its columns."""
        if self._spellings is None:
            derived, find = self._derivations, self._names.find
            derived.check(lambda name: find(name) is not None, super().names)
            for name in derived.names if self._axis == "columns" else ():
                holders = self._holders_of_inputs(name)
                if not holders or (find(name) and holders != super().holders(name)):
                    problem = "no one part holds all that it needs, and any column of that name"
                    raise DataError(f"{derived.place(name)}: {problem}")
            self._spellings = {fold(name): find(name) or tidy(name) for name in derived.names}
        return self._derivations

    @property
    def names(self) -> list[str]:
        if not self.derivations.names:
            return super().names
        if self._listed is None:
            allowed = set(stored := super().names)
            self._listed = [
                name
                for name in dict.fromkeys([*stored, *map(self.resolve, self.derivations.names)])
                if allowed.issuperset(map(self._names.resolve, self.inputs(name)))
            ]
        return self._listed

    def __contains__(self, name: str) -> bool:
        return name in self.derivations or super().__contains__(name)

    def resolve(self, name: str) -> str:
        if name in self.derivations:
            assert self._spellings is not None
            return self._spellings[fold(name)]
        if self.derivations.names and name not in self and any(self.rows):
            raise DataError(f"the dataset has no column {name!r}; {suggest(name, self.names)}")
        return super().resolve(name)

    def held(self, rank: int | None = None) -> list[str]:
        if self._axis == "rows" or not self.derivations.names:
            return super().held(rank)
        rank = self._gate.rank if rank is None else rank
        return [name for name in self.names if rank in self._holders_of_inputs(name)]

    def lack(self, name: str) -> str | None:
        return next(filter(None, map(super().lack, self.inputs(name))), None)

    def is_derived(self, name: str) -> bool:
        return name in self.derivations or self.is_computed(name)

    def inputs(self, name: str) -> list[str]:
        """The stored columns that are read for a column."""
        return [used for used in self._derivations.inputs(name) if not self._is_site(used)]

    def expand(self, variable: Variable, derivations: Derivations | None = None) -> Variable:
        """The variable over stored columns, by the dataset's derivations or by others."""
        expression = (derivations or self.derivations).expand(variable.expression)
        if expression == variable.expression and not any(
            map(self.is_computed, names_in(expression))
        ):
            return variable
        return replace(variable, expression=expression, is_derived=True)

    def for_model(self, saved: Derivations) -> Derivations:
        """The derivations by which to apply a saved model to this dataset."""
        own = self.derivations
        for name in saved.names:
            if name in own and saved.expand(Name(name)) != own.expand(Name(name)):
                self._gate.warn(
                    f"the dataset derives {name!r} in another way than the model's did; "
                    "the dataset's way is used"
                )
        return saved.for_table(self._is_usable, own)

    def types(self, names: Sequence[str]) -> dict[str, ColumnType]:
        if not self.derivations.names:
            return super().types(names)
        for name in names:
            self.resolve(name)
        stored = super().types([used for name in names for used in self.inputs(name)])
        return {
            name: self.type_of(self.derivations.expand(Name(name)), self.derivations.place(name))
            if name in self.derivations
            else stored[name]
            for name in names
        }

    def type_of(self, expanded: Expression, place: str) -> ColumnType:
        """Collective. The type of an expression over stored columns. `place` starts an error."""
        names = list(dict.fromkeys(names_in(expanded)))
        stored = [name for name in names if not self._is_site(name)]
        if len(stored) < len(names):
            self._gate.is_pooled = False  # A sum over one site's rows is that site's own.
        types = super().types(stored)
        try:
            return type_of(expanded, SITE_TYPE | types)
        except InputError as error:
            raise DataError(f"{place}: {error}") from None

    def schema(self) -> list[dict[str, Any]]:
        stored = {column["name"]: column for column in super().schema()}
        sources = {fold(name): source for name, source in self.derivations.steps}
        return [
            self._entry(name) | {"derived": sources[fold(name)]}
            if name in self.derivations
            else stored[name]
            for name in self.names
        ]

    def _entry(self, name: str) -> dict[str, Any]:
        try:
            return {"name": name, "type": self.types([name])[name]}
        except DataError as error:  # Every rank has the same, as the inputs are agreed by now.
            return {"name": name, "type": None, "problem": str(error)}

    def _is_usable(self, name: str) -> bool:
        return name in self and self.resolve(name) in self.names and not self.lack(name)

    def _is_site(self, name: str) -> bool:
        return name == SITE and self._axis == "rows" and self._names.find(name) is None

    def _holders_of_inputs(self, name: str) -> list[int]:
        holders = [set(Columns.holders(self, used)) for used in self.inputs(name)]
        return sorted(set(range(self._gate.size)).intersection(*holders))
