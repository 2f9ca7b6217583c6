"""The columns of a dataset, as all its parts agree on them.

The ranks exchange summaries of their parts, and then agree on the types of the columns in use.
Every rank draws the same conclusions from the same messages, so a fault in one site's file is
raised by all, in the same words.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl
from scipy.sparse import csr_array

from plait.errors import DataError
from plait.federation.harmonise.part import HarmonisedPart
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.people import People
from plait.federation.schema.names import AgreedNames, PartSummary, summarize
from plait.readers import ColumnType, Source
from plait.readers.names import Names
from plait.readers.types.inference import Reading, infer_types
from plait.spec.harmonising import Harmonising
from plait.spec.part import Axis

MADE_INTO = "\x00>"


class Columns:
    """One rank's view of the agreed columns.

    The first use of any member is collective. So is every call that takes several names or
    describes the dataset: all ranks make it, with the same names and in the same order.
    """

    def __init__(
        self,
        gate: Gate,
        source: Source,
        axis: Axis = "rows",
        harmonising: Harmonising | None = None,
    ) -> None:
        self._harmonising = harmonising or Harmonising()
        self._opened: HarmonisedPart | None = None
        self._gate = gate
        self._source = source
        self._axis = axis
        self._readings: dict[str, Reading] = {}
        self._problems: dict[str, str] = {}
        self._agreed: AgreedNames | None = None
        self._people: People | None = None

    @property
    def part(self) -> HarmonisedPart:
        """This rank's own rows. Whoever reads them here must see to the policy."""
        if self._opened is None:
            self._gate.policy.check_files(self._source.site, self._source.file_names())
            self._opened = HarmonisedPart(self._source, self._harmonising)
        return self._opened

    @property
    def _names(self) -> AgreedNames:
        # Python 3.11's cached_property has one lock for all instances, and ranks may be threads.
        if self._agreed is None:
            own = summarize(self._source, self.part, self._gate.policy)
            self._gate.people = self.people()
            parts = self._gate.admit("column names and the number of rows", own["rows"], own)
            self._agreed = AgreedNames(parts, self._axis)
            for warning in (warning for part in parts for warning in part["warnings"]):
                self._gate.warn(warning)
        return self._agreed

    @property
    def names(self) -> list[str]:
        """Every part's columns, in order of first appearance, without those a policy hides."""
        return self._names.names

    @property
    def stored_names(self) -> list[str]:
        """The `names` that the parts hold, before the dataset derives any."""
        return self._names.names

    @property
    def summaries(self) -> Sequence[PartSummary]:
        """What each rank has told the others of its part."""
        return self._names.parts

    @property
    def sites(self) -> list[str]:
        """Each rank's site."""
        return [part["site"] for part in self._names.parts]

    @property
    def rows(self) -> list[int]:
        """Each rank's number of rows."""
        return [part["rows"] for part in self._names.parts]

    @property
    def is_sparse(self) -> bool:
        """Whether some part is stored without its zeros."""
        return self._names.is_sparse

    def __contains__(self, name: str) -> bool:
        return self._names.find(name) is not None

    def resolve(self, name: str) -> str:
        """The agreed spelling of a column's name."""
        return self._names.resolve(name)

    def held(self, rank: int | None = None) -> list[str]:
        """The columns that a rank holds, by default this one."""
        if self._axis == "rows":
            return self.names
        spelling = self._names.spellings[self._gate.rank if rank is None else rank]
        return [name for name in self.names if name in spelling]

    def holders(self, name: str) -> list[int]:
        """The ranks whose parts have a column, even if a policy hides it."""
        agreed = self._names.resolve(name)
        return [rank for rank, names in enumerate(self._names.spellings) if agreed in names]

    def holds(self, name: str) -> bool:
        """Whether this rank holds a column."""
        agreed = self._names.resolve(name)
        return self._axis == "rows" or agreed in self._names.spellings[self._gate.rank]

    def lack(self, name: str) -> str | None:
        """A message about a part that lacks a column which others have, if there is one."""
        return self._names.lack(self._names.resolve(name))

    def problem(self, name: str) -> str | None:
        """Why a stored column has no type, if the ranks have tried to agree on one and failed."""
        return self._problems.get(self._names.find(name) or name)

    def is_computed(self, name: str) -> bool:
        """Whether some part recodes or derives a column."""
        return bool(self._names.computed) and self._names.find(name) in self._names.computed

    @property
    def has_derived(self) -> bool:
        """Whether any column `is_derived`."""
        return bool(self._names.computed or self._harmonising.dataset_derive)

    def is_derived(self, name: str) -> bool:
        """Whether a column's values are computed anywhere, and not just read."""
        return self.is_computed(name)

    def own_name(self, name: str) -> str | None:
        """How this rank's `part` spells a column, if it has it."""
        return self._names.spellings[self._gate.rank].get(self._names.resolve(name))

    def for_ledger(self, name: str, label: str | None = None) -> list[str]:
        """The file's columns behind a column, marked with what they are made into."""
        if name not in self:
            return [name]
        label = label or (name if self.is_computed(name) else None)
        real = self.part.real_columns(self._own(name))
        return [f"{column}{MADE_INTO}{label}" for column in real] if label else real

    def place(self, row: int) -> str:
        """The site, file and line of one of this part's rows."""
        return self._source.open().place(row)

    def people(self) -> People:
        """Who each of this part's rows is, by the policy's `unit`. Rows without an id are one."""
        if self._people is None:
            ids, self._people = self.person_ids(), People()
            if ids is not None and len(ids):
                self._people = People(ids.rank("dense").fill_null(0).to_numpy())
        return self._people

    def person_ids(self) -> pl.Series | None:
        """The column that the policy's `unit` names, if it has one. It must stay at the site."""
        policy, contents = self._gate.policy, self._source.open()
        if policy.unit is None:
            return None
        if not contents.rows:
            return pl.Series(dtype=pl.String)
        if (name := Names([contents.names]).find(policy.unit)) is None:
            policy.refuse_without_unit(self._source.site, repr(self._source.path))
        return contents.frame({name: (name, Reading("text"))}).to_series()

    def keys(self, name: str) -> pl.Series:
        """A column by which to match rows. It may be one of the policy's `identifiers`."""
        self._agree([agreed := self._names.resolve(name)], for_matching=True)
        if agreed in self._problems:
            raise DataError(self._problems[agreed])
        return next(self.batches({name: self._readings[agreed]})).to_series()

    def types(self, names: Sequence[str]) -> dict[str, ColumnType]:
        """The type of each column."""
        return {name: reading.type for name, reading in self.readings(names).items()}

    def readings(self, names: Sequence[str]) -> dict[str, Reading]:
        """How each column is to be read."""
        agreed = list(map(self._names.resolve, names))
        self._agree(agreed)
        for name in agreed:
            if name in self._problems:
                raise DataError(self._problems[name])
            if warning := self._readings[name].warning:
                self._gate.warn(warning)
        return {asked: self._readings[name] for asked, name in zip(names, agreed, strict=True)}

    def holds_dates(self, names: Sequence[str]) -> list[bool]:
        """Whether each text column has a date at some site."""
        own = [self.holds(name) and self.part.holds_dates(self._own(name)) for name in names]
        return list(self._gate.any(own))

    def date_warnings(self, name: str) -> set[str]:
        """What this part has found while it read a column as dates."""
        return self.part.date_warnings(self._own(name))

    def frame(self, names: Sequence[str]) -> pl.DataFrame:
        """This part's rows: numbers and booleans as Float64, text and dates as String."""
        batches = self.batches(self.readings(names))
        return pl.DataFrame([column for batch in batches for column in batch])

    def batches(self, readings: Mapping[str, Reading]) -> Iterator[pl.DataFrame]:
        """This part's rows, a few columns at a time. It does not communicate."""
        for batch in self.part.stored.batches([name for name in readings if self.holds(name)]):
            yield self.part.frame({name: (self._own(name), readings[name]) for name in batch})

    def sparse(self, names: Sequence[str]) -> csr_array:
        """Numeric columns as a sparse matrix with NaN for missing."""
        if self._names.is_all_features:  # There may be millions, and nothing to agree on.
            own = list(map(self._names.resolve, names))
            self._gate.policy.check_columns(self._source.site, own)
        else:
            own = self._own_numeric(names)
        return self.part.sparse(own)

    def schema(self) -> list[dict[str, Any]]:
        """Every column with its type, or with the problem that keeps it from having one."""
        self._agree(self._names.names)
        return [
            {"name": name, "type": None, "problem": self._problems[name]}
            if name in self._problems
            else {"name": name, "type": self._readings[name].type}
            for name in self._names.names
        ]

    def detected(self) -> list[dict[str, Any]]:
        """How each rank's files were read."""
        part = {"site": self._source.site, "path": self._source.path}
        rows = self.rows[self._gate.rank]
        files = self._source.open().detected
        return self._gate.reveal("how the files were read", part | {"rows": rows, "files": files})

    def _own(self, name: str) -> str:
        return self._names.spellings[self._gate.rank].get(self._names.resolve(name), name)

    def _own_numeric(self, names: Sequence[str]) -> list[str]:
        for name, reading in self.readings(names).items():
            if reading.type in ("text", "date"):
                raise DataError(
                    f"column {name!r} holds text or codes, and numbers are needed here; "
                    f"leave it out, or set `types: {{{name}: number}}`"
                )
        spelling, by_rows = self._names.spellings[self._gate.rank], self._axis == "rows"
        agreed = map(self._names.resolve, names)
        return [spelling.get(name, name) for name in agreed if by_rows or name in spelling]

    def _agree(self, names: Sequence[str], for_matching: bool = False) -> None:
        """Give every name a type or a problem, with all of them in the same rounds."""
        spelling = self._names.spellings[self._gate.rank]
        known = self._readings.keys() | self._problems.keys()
        new = [name for name in dict.fromkeys(names) if name not in known]
        policy, own = self._gate.policy, [spelling[name] for name in names if name in spelling]
        real = (
            column
            for name in own
            for column in self.part.real_columns(name)
            if self.part.is_computed(name) or not (for_matching and policy.is_identifier(column))
        )
        policy.check_columns(self._source.site, real)
        if not all(map(self._names.is_made_alike, self._names.computed.intersection(names))):
            # Such a column can tell the sites apart, as `site` does, or be made up at some of them.
            self._gate.is_pooled = False
        untyped = []
        for name in new:
            if lack := self._names.lack(name):
                self._problems[name] = lack
            elif self._names.is_numeric(name):
                self._readings[name] = Reading("number")
            else:
                untyped.append(name)
        if not untyped:
            return
        mine = self.part.cell_counts([spelling[n] for n in untyped if n in spelling])
        cell_counts = {name: mine[spelling[name]] if name in spelling else [] for name in untyped}
        for name, decided in infer_types(cell_counts, self._gate).items():
            if isinstance(decided, DataError):
                self._problems[name] = str(decided)
            else:
                self._readings[name] = decided
