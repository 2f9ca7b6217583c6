"""A part's contents after its own `rename`, `recode` and `derive`.

A column is computed when it is first read. By then the policy has seen its `real_columns`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack

from plait.errors import DataError, InputError
from plait.federation.harmonise.computed import Column, derive, recode
from plait.federation.harmonise.derivations import SITE, Derivations
from plait.formula.expression import Name
from plait.readers import Source
from plait.readers.contents import Contents
from plait.readers.names import Names, fold, tidy
from plait.readers.types.inference import CellCounts, Reading
from plait.spec.harmonising import Harmonising
from plait.spec.strict import suggest


class HarmonisedPart:
    """It is read as `Contents` is, under the new names. `stored` has the file's own."""

    def __init__(self, source: Source, harmonising: Harmonising) -> None:
        self.stored = stored = source.open()
        self._site, self._where = source.site, source.where
        if not stored.rows:  # The names of an empty part mean nothing.
            harmonising = Harmonising()
        is_changed = harmonising.rename or harmonising.recode or harmonising.derive
        if is_changed and stored.features is not None:
            raise InputError(f"{self._where}: a sparse part cannot rename, recode or derive")
        self._real = self._rename(harmonising.rename)
        self._renamed = Names([list(self._real)])
        self._codes = {
            self._find(name, "recode", self._renamed): codes
            for name, codes in harmonising.recode.items()
        }
        self._derived = Derivations(harmonising.derive, self._where)
        self._derived.check(lambda name: bool(self._renamed.find(name)), list(self._real))
        new = [name for name in self._derived.names if not self._renamed.find(name)]
        self.names = [*self._real, *map(tidy, new)]
        self._computed: dict[tuple[str, str], Column] = {}

    @property
    def recipes(self) -> dict[str, str]:
        """For each recoded or derived column, a digest that is equal where it is made alike."""
        recipes = {}
        for name in self.names if self._codes or self._derived.names else ():
            if name in self._derived or name in self._codes:
                inputs = map(self._renamed.find, self._derived.inputs(name))
                codes = [
                    sorted(self._codes.get(n, {}).items()) if n else self._site for n in inputs
                ]
                recipe = self._derived.expand(Name(name)), codes
                recipes[name] = sha256(ascii(recipe).encode()).hexdigest()[:32]
        return recipes

    @property
    def warnings(self) -> list[str]:
        """They follow from the job alone."""
        return [
            f"`recode` makes values of {name!r} true or false; if you wrote yes and no, "
            "put them in quotes"
            for name, codes in self._codes.items()
            if any(isinstance(value, bool) for value in codes.values())
        ]

    @property
    def named_in_options(self) -> list[str]:
        """The columns that `read` names, under their new names."""
        new = {fold(real): name for name, real in self._real.items()}
        return [new.get(fold(name), name) for name in self.stored.named_in_options]

    def real_columns(self, name: str) -> list[str]:
        """The file's columns that are read for a column."""
        if name not in self._derived:
            return [self._real.get(name, name)]
        inputs = filter(None, map(self._renamed.find, self._derived.inputs(name)))
        return list(dict.fromkeys(self._real[each] for each in inputs))

    def is_computed(self, name: str) -> bool:
        return name in self._codes or name in self._derived

    def is_numeric(self, name: str) -> bool:
        return not self.is_computed(name) and self.stored.is_numeric(self._real[name])

    def cell_counts(self, names: Sequence[str]) -> dict[str, list[CellCounts]]:
        result: dict[str, list[CellCounts]] = {}
        for contents, own in self._by_contents({name: name for name in names}).items():
            counts = contents.cell_counts(list(own.values()))
            result |= {name: counts[there] for name, there in own.items()}
        return result

    def holds_dates(self, name: str) -> bool:
        contents, own = self._column(name)
        return contents.holds_dates(own)

    def date_warnings(self, name: str) -> set[str]:
        sources = [(self.stored, real) for real in self.real_columns(name)]
        sources += [column for (_, label), column in self._computed.items() if label == name]
        return {warning for held, own in sources for warning in held.date_warnings.get(own, ())}

    def frame(self, columns: Mapping[str, tuple[str, Reading]]) -> pl.DataFrame:
        loaded: dict[str, pl.Series] = {}
        for contents, own in self._by_contents({k: use[0] for k, use in columns.items()}).items():
            frame = contents.frame({label: (own[label], columns[label][1]) for label in own})
            loaded |= frame.to_dict()
        return pl.DataFrame({label: loaded[label] for label in columns})

    def sparse(self, names: Sequence[str]) -> csr_array:
        if not (self._codes or self._derived.names) or not any(map(self.is_computed, names)):
            own = list(map(self._real.get, names, names))
            return self.stored.sparse(own)
        return csr_array(hstack([csr_array(block) for block in self._dense_blocks(names)]))

    def _dense_blocks(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        for batch in self.stored.batches(names):
            columns = {str(at): (name, Reading("number")) for at, name in enumerate(batch)}
            yield self.frame(columns).to_numpy()

    def _rename(self, rename: Mapping[str, str]) -> dict[str, str]:
        """Each new name, with the one that the column has in the file."""
        if not rename:
            return {name: name for name in self.stored.names}
        known = Names([self.stored.names])
        new = {self._find(old, "rename", known): tidy(name) for old, name in rename.items()}
        if len(new) < len(rename):
            raise InputError(f"{self._where}, `rename`: a column is given twice")
        holders = defaultdict(list)
        for real in self.stored.names:
            holders[fold(new.get(real, real))].append(real)
        for name in new.values():
            if len(clash := holders[fold(name)]) > 1:
                raise DataError(
                    f"{self._where}, `rename`: {clash[0]!r} and {clash[1]!r} would both be "
                    f"{name!r}; give one of them another name"
                )
        return {new.get(real, real): real for real in self.stored.names}

    def _find(self, name: str, step: str, known: Names) -> str:
        if (found := known.find(name)) is None:
            hint = suggest(name, known.union)
            if step == "recode" and fold(name) in map(fold, self.stored.names):
                hint = "`rename` comes first, so give its new name"
            raise DataError(f"{self._where}, `{step}`: no column {name!r}; {hint}")
        return found

    def _by_contents(self, names: Mapping[str, str]) -> dict[Contents, dict[str, str]]:
        """Labelled columns by what holds them, so that those of the file are read together."""
        grouped: dict[Contents, dict[str, str]] = defaultdict(dict)
        for label, name in names.items():
            contents, own = self._column(name)
            grouped[contents][label] = own
        return grouped

    def _column(self, name: str) -> Column:
        if name not in self._derived:
            return self._recoded(name)
        if ("derive", name) not in self._computed:
            found = {used: self._renamed.find(used) for used in self._derived.inputs(name)}
            assert all(own or used == SITE for used, own in found.items())
            inputs = {used: self._recoded(own) for used, own in found.items() if own}
            expression = self._derived.expand(Name(name))
            try:
                column = derive(self.stored, name, expression, inputs, self._site)
            except DataError:
                raise
            except InputError as error:
                raise DataError(f"{self._derived.place(name)}: {error}") from None
            self._computed["derive", name] = column
        return self._computed["derive", name]

    def _recoded(self, name: str) -> Column:
        if name not in self._codes:
            return self.stored, self._real.get(name, name)
        if ("recode", name) not in self._computed:
            column = recode(self.stored, self._real[name], name, self._codes[name])
            self._computed["recode", name] = column
        return self._computed["recode", name]
