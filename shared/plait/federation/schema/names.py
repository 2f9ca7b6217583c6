"""Which part holds which columns: the first thing that the ranks tell each other."""

from collections.abc import Sequence
from typing import TypedDict

from plait.errors import DataError
from plait.federation.harmonise.part import HarmonisedPart
from plait.policy import Policy
from plait.readers import Source
from plait.readers.contents import feature_range
from plait.readers.names import Names, numbered
from plait.spec.part import Axis
from plait.spec.strict import listed, suggest


class PartSummary(TypedDict):
    """A part without its cells. The policy hides `hidden`; `untyped` types must be inferred."""

    site: str
    where: str
    rows: int
    names: list[str]
    hidden: list[str]
    untyped: list[str]
    features: list[int] | None
    named_in_options: list[str]
    recipes: dict[str, str]
    warnings: list[str]


def summarize(source: Source, part: HarmonisedPart, policy: Policy) -> PartSummary:
    """What the other ranks are told of a part, if the policy allows it."""
    contents = part.stored
    if contents.has_forced_names:
        what = "column names from a line that may be data (give `names` instead)"
        policy.check_row_level(source.site, what)
    if contents.is_renamed:
        policy.check_renaming(source.site)
    features = contents.features
    return PartSummary(
        site=source.site,
        where=source.where,
        rows=contents.rows,
        names=part.names,
        hidden=[n for n in part.names if not all(map(policy.allows_column, part.real_columns(n)))],
        untyped=[name for name in part.names if not part.is_numeric(name)],
        features=None if features is None else [features.start, features.stop],
        named_in_options=part.named_in_options,
        recipes=part.recipes,
        warnings=part.warnings,
    )


class AgreedNames:
    """The agreed names, and each rank's own spelling of those that it holds."""

    def __init__(self, parts: Sequence[PartSummary], axis: Axis) -> None:
        self.parts = parts
        self._axis = axis
        spans = [range(*part["features"]) if part["features"] else None for part in parts]
        self.is_sparse = any(span is not None for span in spans)
        if axis == "rows":
            common = feature_range([span for span in spans if span is not None])
            spans = [None if span is None else common for span in spans]
        features = {span: [f"x{index}" for index in span or []] for span in set(spans)}
        # The names of an empty part are ignored, unless all parts are empty.
        is_empty = not any(part["rows"] for part in parts)
        self._names = Names(
            part["names"] + features[span] if part["rows"] or is_empty else []
            for part, span in zip(parts, spans, strict=True)
        )
        self.spellings = self._names.spellings
        self.is_all_features = axis == "rows" and all(
            span is not None and part["names"] == parts[0]["names"] and not part["untyped"]
            for part, span in zip(parts, spans, strict=True)
        )
        """Whether every part is sparse, and holds every column as numbers under the same name."""
        self._untyped = [{*part["untyped"]} for part in parts]
        hidden = {self._names.find(name) for part in parts for name in part["hidden"]}
        self.names = [name for name in self._names.union if name not in hidden]
        self.computed = {self.resolve(name) for part in parts for name in part["recipes"]}
        """The columns that some part recodes or derives."""
        self._check_rows()
        self._check_options()

    def find(self, name: str) -> str | None:
        """The agreed spelling of a name, if any part has it."""
        return self._names.find(name)

    def resolve(self, name: str) -> str:
        """The agreed spelling of a name that some part must have."""
        if (agreed := self.find(name)) is not None:
            return agreed
        if not any(part["rows"] for part in self.parts):
            raise DataError(f"no column {name!r}: the dataset has no rows")
        hint = self._hint(name, self._names.union)
        raise DataError(f"the dataset has no column {name!r}; {hint}")

    def lack(self, name: str) -> str | None:
        """The message about a part that should hold a column and does not."""
        if self._axis == "rows":
            for part, spelling in zip(self.parts, self.spellings, strict=True):
                if part["rows"] and name not in spelling:
                    # A column that stands beside this one at another part is no misspelling of it.
                    beside = next(other for other in self.spellings if name in other)
                    own = list(spelling.values())
                    hint = self._hint(name, [spelling[n] for n in spelling if n not in beside])
                    if not hint.startswith("did you mean"):
                        is_numbered = own == numbered(len(own))
                        hint = (
                            self._hint(name, own)
                            if is_numbered
                            else f"known: {listed(sorted(own))}"
                        )
                    return f"{part['where']}: no column {name!r}, which other parts have; {hint}"
        return None

    def is_numeric(self, name: str) -> bool:
        """Whether every part's format shows a column to hold numbers."""
        pairs = zip(self.spellings, self._untyped, strict=True)
        return not any(spelling.get(name) in untyped for spelling, untyped in pairs)

    def is_made_alike(self, name: str) -> bool:
        """Whether every part recodes and derives a column in the same way, or none does."""
        pairs = zip(self.parts, self.spellings, strict=True)
        return len({part["recipes"].get(own[name]) for part, own in pairs if name in own}) <= 1

    @staticmethod
    def _hint(name: str, known: list[str]) -> str:
        if known and known == numbered(len(known)):
            return f"without a header the columns are x1 to x{len(known)}, unless `names` is set"
        return suggest(name, known[:20_000])

    def _check_rows(self) -> None:
        first = self.parts[0]
        for part in self.parts if self._axis == "columns" else []:
            if part["rows"] != first["rows"]:
                raise DataError(
                    f"parts split by columns must hold the same rows, but {first['where']} has "
                    f"{first['rows']:,} and {part['where']} has {part['rows']:,}"
                )

    def _check_options(self) -> None:
        """A misspelt name under `missing` would otherwise leave its markers in as numbers."""
        for part in self.parts:
            for name in part["named_in_options"] if part["rows"] else []:
                if self.find(name) is None:
                    raise DataError(
                        f"{part['where']}: an option under `read` names {name!r}, which is not a "
                        f"column; {self._hint(name, self._names.union)}"
                    )
