"""The columns of a dataset, as all its parts agree on them.

The ranks first exchange outlines of their parts, and then, for the columns in use alone, tallies of
the kinds of their cells. Every rank draws the same conclusions from the same messages, so a fault
in one site's file is raised by all, in the same words.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from scipy.sparse import csr_array

from plait.errors import DataError
from plait.federation.pooling.gate import Gate
from plait.federation.schema.outlines import Outlines, outline
from plait.readers import ColumnType, Source
from plait.readers.types.tally import decide
from plait.spec.part import Axis


class Columns:
    """One rank's view of the agreed columns.

    The first use of any member is collective. So is every call that takes several names or
    describes the dataset: all ranks make it, with the same names and in the same order.
    """

    def __init__(self, gate: Gate, source: Source, axis: Axis = "rows") -> None:
        self._gate = gate
        self._source = source
        self._axis = axis
        self._types: dict[str, ColumnType] = {}
        self._problems: dict[str, str] = {}
        self._agreed: Outlines | None = None

    @property
    def _outlines(self) -> Outlines:
        # Python 3.11's cached_property has one lock for all instances, and ranks may be threads.
        if self._agreed is None:
            outlines = self._gate.reveal(
                "column names and the number of rows", outline(self._source, self._gate.policy)
            )
            self._agreed = Outlines(outlines, self._axis)
        return self._agreed

    @property
    def names(self) -> list[str]:
        """Every part's columns, in order of first appearance, without those a policy hides."""
        return self._outlines.names

    @property
    def sites(self) -> list[str]:
        """Each rank's site."""
        return [part["site"] for part in self._outlines.outlines]

    @property
    def rows(self) -> list[int]:
        """Each rank's number of rows."""
        return [part["rows"] for part in self._outlines.outlines]

    @property
    def is_sparse(self) -> bool:
        """Whether some part is stored without its zeros."""
        return self._outlines.is_sparse

    def __contains__(self, name: str) -> bool:
        return self._outlines.find(name) is not None

    def resolve(self, name: str) -> str:
        """The agreed spelling of a column's name."""
        return self._outlines.resolve(name)

    def held(self, rank: int | None = None) -> list[str]:
        """The columns that a rank holds, by default this one."""
        if self._axis == "rows":
            return self.names
        spelling = self._outlines.spellings[self._gate.rank if rank is None else rank]
        return [name for name in self.names if name in spelling]

    def holds(self, name: str) -> bool:
        """Whether this rank holds a column."""
        agreed = self.resolve(name)
        return self._axis == "rows" or agreed in self._outlines.spellings[self._gate.rank]

    def lack(self, name: str) -> str | None:
        """A message about a part that lacks a column which others have, if there is one."""
        return self._outlines.lack(self.resolve(name))

    def place(self, row: int) -> str:
        """The site, file and line of one of this part's rows."""
        return self._source.open().place(row)

    def types(self, names: Sequence[str]) -> dict[str, ColumnType]:
        """The type of each column."""
        agreed = list(map(self._outlines.resolve, names))
        self._agree(agreed)
        for name in agreed:
            if name in self._problems:
                raise DataError(self._problems[name])
        return {asked: self._types[name] for asked, name in zip(names, agreed, strict=True)}

    def frame(self, names: Sequence[str]) -> pl.DataFrame:
        """This part's rows: numbers and booleans as Float64, text as String, missing as null."""
        return pl.DataFrame([column for batch in self.batches(names) for column in batch])

    def batches(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """The same as `frame`, a few columns at a time. Iterating does not communicate."""
        types = self.types(names)
        contents = self._source.open()
        return (
            contents.frame({name: (self._own(name), types[name]) for name in batch})
            for batch in contents.batches([name for name in types if self.holds(name)])
        )

    def sparse(self, names: Sequence[str]) -> csr_array:
        """Numeric columns as a sparse matrix with NaN for missing."""
        if self._outlines.is_all_features:  # There may be millions, and nothing to agree on.
            own = list(map(self._outlines.resolve, names))
            self._gate.policy.check_columns(self._source.site, own)
        else:
            own = self._own_numeric(names)
        return self._source.open().sparse(own)

    def schema(self) -> list[dict[str, Any]]:
        """Every column with its type, or with the problem that keeps it from having one."""
        self._agree(self.names)
        return [
            {"name": name, "type": self._types.get(name)}
            | ({"problem": self._problems[name]} if name in self._problems else {})
            for name in self.names
        ]

    def detected(self) -> list[dict[str, Any]]:
        """How each rank's files were read."""
        part = {"site": self._source.site, "path": self._source.path}
        rows = self.rows[self._gate.rank]
        files = self._source.open().detected
        return self._gate.reveal("how the files were read", part | {"rows": rows, "files": files})

    def _own(self, name: str) -> str:
        return self._outlines.spellings[self._gate.rank].get(self.resolve(name), name)

    def _own_numeric(self, names: Sequence[str]) -> list[str]:
        for name, type in self.types(names).items():
            if type == "text":
                raise DataError(
                    f"column {name!r} holds text or codes, and numbers are needed here; "
                    f"leave it out, or set `types: {{{name}: number}}`"
                )
        spelling, by_rows = self._outlines.spellings[self._gate.rank], self._axis == "rows"
        agreed = map(self._outlines.resolve, names)
        return [spelling.get(name, name) for name in agreed if by_rows or name in spelling]

    def _agree(self, names: Sequence[str]) -> None:
        """Give every name a type or a problem, in one round at most."""
        outlines = self._outlines
        spelling = outlines.spellings[self._gate.rank]
        new = [n for n in dict.fromkeys(names) if n not in self._types and n not in self._problems]
        self._gate.policy.check_columns(
            self._source.site, (spelling[n] for n in new if n in spelling)
        )
        open_names = []
        for name in new:
            if lack := outlines.lack(name):
                self._problems[name] = lack
            elif outlines.is_numeric(name):
                self._types[name] = "number"
            else:
                open_names.append(name)
        if not open_names:
            return
        mine = self._source.open().tallies([spelling[n] for n in open_names if n in spelling])
        gathered = self._gate.reveal(
            "the kinds of cells",
            [mine[spelling[name]] if name in spelling else [] for name in open_names],
        )
        for at, name in enumerate(open_names):
            try:
                self._types[name] = decide(name, [t for theirs in gathered for t in theirs[at]])
            except DataError as error:
                self._problems[name] = str(error)
