"""The table that an algorithm sees as `task.data`."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from plait.arrays import Floats, Mask
from plait.collective import Group
from plait.errors import DataError, InputError, UsageError
from plait.federation.design.agree_encoding import agree_on_encoding
from plait.federation.design.build import (
    DesignMatrix,
    RowCounts,
    apply_scaling,
    build_design,
    select_rows,
    standardize,
)
from plait.federation.design.clusters import Clusters
from plait.federation.design.encoding import Coded, Encoding, Unknown
from plait.federation.design.features import FeatureReader, build_compact, without_features
from plait.federation.design.request import (
    MatrixOptions,
    MatrixRequest,
    column_or_expression,
    parse_request,
)
from plait.federation.design.rows import RowSelection
from plait.federation.design.subgroups import RowGrouping
from plait.federation.harmonise.cohort import Cohort, clauses, hide_complements
from plait.federation.harmonise.columns import DerivedColumns
from plait.federation.harmonise.comparison import compare_sites
from plait.federation.harmonise.frames import presence, read_frame
from plait.federation.harmonise.leverage import singling_out
from plait.federation.items import as_folder, site_files, written_records
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.histograms import Histogram, histograms
from plait.federation.pooling.people import People, draw_by_id
from plait.federation.pooling.pooled_bins import Quantile, bounded_quantiles
from plait.federation.pooling.quantiles import quantiles
from plait.federation.schema.row_keys import compare_keys
from plait.formula.expression import Expression, parse_expression
from plait.formula.terms import Formula, Variable
from plait.policy import Policy
from plait.readers import Source
from plait.readers.edges import Edges, read_edges
from plait.readers.folder import CONTENT, File
from plait.readers.records import Records
from plait.spec.harmonising import Harmonising
from plait.spec.maps import FederationMap
from plait.spec.part import Axis


class FederatedTable:
    """A table of which this task holds some rows or, along the axis "columns", some columns.

    It is lazy: nothing is read until it is needed. But for `where`, `disclose` and those about
    edges, its members are collective: all ranks use them in the same order with the same arguments.
    """

    def __init__(
        self,
        group: Group,
        source: Source,
        policy: Policy,
        axis: Axis = "rows",
        harmonising: Harmonising | None = None,
    ) -> None:
        if harmonising and source.is_edge_list:
            raise InputError("an edge list takes no `rename`, `recode`, `derive` or `cohort`")
        harmonising = harmonising or Harmonising()
        self.site, self.policy, self.axis = source.site, policy, axis
        self.gate = Gate(group, source.site, policy)
        self.columns = DerivedColumns(self.gate, source, axis, harmonising)
        self._date_format = harmonising.date_format
        self._cohort = Cohort(harmonising.cohort, self.columns)
        self._source = source
        self._conditions: tuple[Expression, ...] = ()
        self._mask: Mask | None = None
        self._was_mask_pooled = False
        self._matching: Mask | None = None

    @property
    def names(self) -> list[str]:
        """The agreed names of the columns."""
        return self.columns.names

    @property
    def map(self) -> FederationMap:
        """The map of the whole table, before any `where`."""
        columns = self.columns
        if self.axis == "rows":
            return FederationMap.split(0, columns.rows, len(columns.names), columns.sites)
        seen: set[str] = set()
        widths = []
        for rank in range(len(columns.sites)):
            widths.append(len(set(columns.held(rank)) - seen))
            seen.update(columns.held(rank))
        return FederationMap.split(1, widths, columns.rows[0], columns.sites)

    @property
    def is_edge_list(self) -> bool:
        """Whether this part is read with `format: edges`, and so has `edges` but no columns."""
        return self._source.is_edge_list

    @property
    def warnings(self) -> list[str]:
        """Doubts about the data that have come up so far, for the result to pass on."""
        return list(self.gate.warnings)

    @property
    def is_pooled(self) -> bool:
        """Whether the policies judge pooled counts. It ends if too few sites have rows in use."""
        return self.gate.is_pooled

    @property
    def is_secure(self) -> bool:
        """Whether sums hide each site's term. That ends if too few sites have rows in use."""
        return self.gate.is_secure

    @property
    def limits(self) -> Policy:
        """The limits by which to withhold: this site's, or if `is_pooled` the sites' strictest."""
        return self.gate.limits

    @property
    def people(self) -> People:
        """Counts the people among the rows of the latest `matrix`, `encode` or `mask`."""
        return self.gate.people

    def where(self, condition: str | None) -> "FederatedTable":
        """The rows of which `condition` is true, and not false or unknown. None keeps them all."""
        narrowed = copy(self)
        if condition is not None:
            narrowed._conditions += tuple(clauses(parse_expression(condition, "`where`")))
            narrowed._mask = None
        return narrowed

    def matching(self, *patterns: str) -> "FederatedTable":
        """With `format: files`, the rows whose paths end as some pattern does, such as "*.png"."""
        self.policy.check_files(self.site, self._source.file_names())
        narrowed, matches = copy(self), as_folder(self._source).matches(patterns)
        narrowed._matching = matches if self._matching is None else matches & self._matching
        narrowed._mask = None
        return narrowed

    def files(self, pattern: str | None = None) -> list[File]:
        """This part's files that are in use and match `pattern`, by path. None is read yet.

        images = [PIL.Image.open(file.open()) for file in task.data.files("*.png")]
        """
        folder = as_folder(self._source)
        self.policy.check_columns(self.site, [CONTENT])
        return folder.hand_out((self if pattern is None else self.matching(pattern)).mask())

    def records(self, names: Sequence[str] | None = None) -> Records:
        """This part's rows in use as dicts, of some columns or of all that the policy allows.

        JSON Lines are given as they were written, and need not fit in memory.
        """
        kept = self.mask()
        written = written_records(self.columns, self.policy, self.site, names)
        if self.gate.any(written is None) or written is None:  # A frame is collective.
            rows = self.frame(self.names if names is None else names).iter_rows(named=True)
            return Records(rows, kept, self.columns.place)
        return Records(compress(written, kept), kept, self.columns.place)

    def site_files(self, folder: str, names: Sequence[str]) -> list[File]:
        """The files that match `names` in another of the site's folders, such as a model's.

        They are no rows, but the policy's `files` and the audit log cover them. The list is empty
        if there is no such folder. It is not collective.
        """
        return site_files(self._source, self.policy, folder, names)

    def disclose(self, what: str) -> None:
        """Declare that `what` will send values of single rows. The site's policy may refuse."""
        self.gate.disclose(what)

    def sum(
        self, x: ArrayLike, *, rows: int | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Add up `x`, which is computed from this part's rows, over all parts.

            total, count = task.data.sum([x.sum(), len(x)])

        The policy refuses if the table has too few rows. Give `rows` if `x` covers fewer than all.
        """
        self._check_rows()
        return self.gate.sum(x, rows=rows, out=out)

    def any(self, flags: ArrayLike) -> NDArray[np.bool_]:
        """For each flag, whether some part has set it."""
        return self.gate.any(flags)

    def union(
        self,
        columns: Mapping[str, Mapping[Any, int]],
        people: Mapping[str, Mapping[Any, int]] | None = None,
    ) -> dict[str, dict[Any, int]]:
        """Pool each column's levels, given with their counts here.

            wards = task.data.union({"ward": Counter(own_wards)})["ward"]

        The policy may refuse a rare level. Under a `unit`, it judges the counts in `people`.
        """
        return self.gate.union(columns, people)

    def maximum(self, x: ArrayLike) -> NDArray[Any]:
        """The element-wise maximum over all parts. The policy must allow values of single rows."""
        return self.gate.maximum(x)

    def factor(self, r: Floats) -> Floats:
        """The R of a QR factorisation of all parts' rows, from that of this part's."""
        return self.gate.factor(r)

    def tally(self, columns: Sequence[Mapping[Any, int]], *, named: bool) -> list[dict[Any, int]]:
        """If `is_pooled`, pool levels and refuse none. Unnamed ones become opaque tuples."""
        return self.gate.tally(columns, named=named)

    def quantiles(self, columns: Sequence[Floats], probabilities: Sequence[float]) -> Floats:
        """Exact pooled quantiles, a row for each of `columns`. They show single rows."""
        return quantiles(self.gate, columns, probabilities)

    def bounded_quantiles(
        self, columns: Sequence[Floats], probabilities: Sequence[float]
    ) -> list[list[Quantile]]:
        """If `is_pooled`, each column's quantiles as (estimate, low, high). They show no row."""
        return bounded_quantiles(self.gate, columns, probabilities)

    def histograms(self, what: str, values: Floats, weights: Floats) -> list[Histogram]:
        """Histograms that together cover all parts' sorted `values`, as the policy allows."""
        return histograms(self.gate, what, values, weights)

    def reveal(self, what: str, value: Any, *, row_level: bool = False) -> list[Any]:
        """Show `value` to all tasks, and get every rank's. The audit log lists `what`.

        Set `row_level` if it shows values of single rows, so that the policy can refuse.
        """
        return self.gate.reveal(what, value, row_level=row_level)

    def broadcast(self, what: str, value: Any, root: int = 0, *, row_level: bool = False) -> Any:
        """Reveal the root's `value` alone."""
        return self.gate.broadcast(what, value, root, row_level=row_level)

    def assume_same(self, value: Any) -> None:
        """Check, at no cost in round trips, that all ranks have worked out the same `value`.

        Its digest goes with the next collective call. If the digests differ, that call raises
        `MismatchError` on all ranks. All see the digest, so `value` must follow from totals alone.
        """
        self.gate.assume_same(value)

    def check_size(self, rows: int, parameters: int = 0) -> None:
        """Refuse, once for many sums, if they cover too few `rows` for so many `parameters`."""
        self.gate.check_size(rows, parameters)

    def check_counts(self, columns: Mapping[str, ArrayLike]) -> None:
        """Refuse sums by levels if one is rare. Give each column's counts of `people` here."""
        self.gate.check_counts(columns)

    def fewest_rows(self) -> int:
        """How many of the rows in use surely cover as many people as the `limits` ask for."""
        return self.gate.fewest_rows()

    def draw_by_person(self, key: bytes) -> Floats | None:
        """If the policy has a `unit`, a uniform number from 0 up to 1 for each row of this part.

        It follows from `key` and the person's id, so it must stay at the site. This sends nothing.
        """
        ids = self.columns.person_ids()
        return None if ids is None else draw_by_id(ids, key)

    def judge_per_site(self) -> None:
        """Call this before computing anything for one site, as that is the site's own sum."""
        self.gate.is_pooled = False

    def warn(self, text: str) -> None:
        """Add to `warnings`. It sends nothing."""
        self.gate.warn(text)

    def mask(self) -> Mask:
        """Which of this part's rows are in the cohort and pass `where`."""
        # A derived column that ends pooled counts has the rows judged again.
        is_stale = self._was_mask_pooled and not self.is_pooled and self.columns.has_derived
        if self._mask is None or is_stale:
            selection = self._selection()
            selection.load([], self._expanded_conditions())
            selection.settle("keep", (), None)
            self.gate.admit("whether enough rows are in use", int(selection.kept.sum()), None)
            self._mask, self._was_mask_pooled = selection.kept, self.is_pooled
            self._cohort.last_use = selection.kept, selection.kept
        return self._mask.copy()

    def frame(self, names: Sequence[str]) -> pl.DataFrame:
        """This part's rows that pass `where`, as they were read or derived."""
        columns = self.columns
        if derived := list(filter(columns.is_derived, names)):
            columns.types(derived)  # This may end pooled counts, so it comes before the rows.
        kept = self.mask()
        frame = read_frame(self._selection, columns, names, kept)
        if self.gate.check_rows:
            self.gate.check_rows(kept, presence(columns, frame))
        return frame if kept.all() or not frame.width else frame.filter(pl.Series(kept))

    def singling_out(self, names: Sequence[str]) -> list[str]:
        """The derived columns among `names` whose sums would show a row, by this site's policy."""
        return singling_out(self._selection(), self.columns, names, self.mask())

    def compare_sites(self) -> dict[str, Any] | None:
        """The sites' columns side by side, as far as each policy allows, and their mismatches."""
        return compare_sites(self.gate, self.columns) if self.axis == "rows" else None

    def flow(self) -> list[dict[str, Any]] | None:
        """The rows that each step of the cohort keeps, excludes and cannot judge, if it has any."""
        return self._cohort.flow(self._selection()) if self._cohort.steps else None

    def edges(self, *, weighted: bool = True) -> Edges:
        """This part as an edge list. It is not collective, and takes no `where`."""
        if self._conditions:
            raise UsageError("`where` does not apply to an edge list")
        edges = read_edges(self._source, self.policy, weighted)
        self.gate.has_rows_in_use = True  # Reading them has checked their number.
        return edges

    def matrix(self, columns: str | Sequence[str] | None = None, **options: Any) -> DesignMatrix:
        """Agree on an encoding of some columns, or of a formula such as "y ~ a * b", and apply it.

        Without `columns`, it takes all that no option names. Text gets a column for each level.

        label, weights, offset: a column or an expression, given for the same rows as the matrix.
        classes: treat the label as a factor even if it is a number.
        key: along the axis "columns", a column that must be equal in all parts.
        cluster: a column that groups rows into `clusters`. It may be one of the identifiers.
        by: a column or an expression, for `subgroups`. The policy judges each of them.
        extras: further columns or expressions of numbers, given for the same rows.
        strata: columns or expressions of any type, whose values are given as they are.
        missing: "error" (the default for a list), "drop" (for a formula), "keep" as NaN, or
            "impute" the pooled mean or most common level.
        categorical: columns of numbers to treat as factors.
        bins: for a column, its bins' inner edges, or a number of bins.
        binning: whether a number of bins are equal in "width" or in "count".
        drop_first: give a factor's first level no column.
        center, scale: subtract each column's pooled mean; divide by its standard deviation.
        sparse: whether `local` is a SciPy CSR array. By default it is for a sparse file's columns.
        """
        selection, chosen = self._selection(), MatrixOptions(**options)
        written = parse_request(selection, columns, chosen)
        request = written.with_variables(self.columns.expand)
        self._load(selection, request)
        counts = self._select_rows(selection, request)
        encoding = self._with_derivations(agree_on_encoding(selection, request), written)
        grouping = RowGrouping(selection, request)
        design = build_design(selection, request, encoding, counts, are_levels_checked=True)
        grouping.add_to(design)
        if chosen.center or chosen.scale:
            standardize(design, chosen.center, chosen.scale)
        return design

    def features(self, columns: Sequence[str] | None = None, **options: Any) -> FeatureReader:
        """As `matrix`, but with one column for each feature, to be read a few at a time.

        It takes the options `label`, `classes`, `weights` and `categorical`. Only a row that lacks
        its label or weight is dropped.
        """
        selection = self._selection()
        written = parse_request(selection, columns, MatrixOptions(**options))
        request = written.with_variables(self.columns.expand)
        self._load(selection, without_features(request))
        reader = FeatureReader(selection, request, self._select_rows)
        reader.rows.encoding = self._with_derivations(reader.rows.encoding, written)
        return reader

    def encode(
        self,
        encoding: Encoding,
        *,
        label: bool = True,
        weights: str | None = None,
        key: str | None = None,
        unknown: Unknown = "error",
    ) -> DesignMatrix:
        """Apply a stored encoding. Rows are dropped if they lack a value that it cannot fill."""

        def variable(coded: Coded, role: str) -> Variable:
            # `C(f)` and `f` are stored alike, and must stay two variables.
            parsed, factor = coded.expression, coded.levels is not None
            written = Variable(parsed, parsed, coded.source, coded.name, factor, role)
            return self.columns.expand(written, derivations)

        selection, derivations = self._selection(), self.columns.for_model(encoding.derivations)
        predictors = [variable(coded, str(at)) for at, coded in enumerate(encoding.variables)]
        formula = Formula(
            variable(encoding.label, "label") if label and encoding.label else None,
            encoding.intercept,
            tuple(tuple(predictors[at] for at, _ in term) for term in encoding.terms),
            tuple(variable(coded, "offset") for coded in encoding.offsets),
        )
        fills = encoding.sparse_fill or any(v.fill is not None for v in encoding.variables)
        options = MatrixOptions(key=key, missing="impute" if fills else "drop")
        weight = column_or_expression(selection, weights, "weights")
        weight = weight and self.columns.expand(weight)
        request = MatrixRequest(formula, options, weight, plain=encoding.sparse_columns)
        self._load(selection, request, [n for n, type in encoding.types.items() if type == "date"])
        for name, kind in selection.types.items():
            fitted = encoding.types.get(name, kind)
            if (fitted in ("text", "date")) != (kind in ("text", "date")):
                raise DataError(f"{name!r} is a {kind} column here, and was {fitted} in the model")
        paired = zip(
            [*predictors, formula.response], [*encoding.variables, encoding.label], strict=True
        )
        for used, coded in paired:
            if used and coded and (used.is_derived or encoding.derive):
                kind, fitted = selection.kinds[used], encoding.type_of(coded)
                if (kind == "text") != (fitted == "text"):
                    raise DataError(f"{coded.name!r} is {kind} here, and was {fitted} in the model")
        if encoding.is_compact:
            return build_compact(selection, request, encoding, self._select_rows, unknown)
        counts = self._select_rows(selection, request)
        design = build_design(selection, request, encoding, counts, unknown)
        apply_scaling(design)
        return design

    def _with_derivations(self, encoding: Encoding, written: MatrixRequest) -> Encoding:
        used = (v.expression for v in (*written.predictors, *written.row_variables))
        if derive := self.columns.derivations.needed_for(used):
            return encoding.model_copy(update={"derive": derive, "date_format": self._date_format})
        return encoding

    def sites_as_clusters(self, design: DesignMatrix) -> Clusters:
        """A cluster for each site's rows of `design`, for a model that sends only pooled sums.

        Unlike `cluster="site"`, this leaves counts pooled.
        """
        ids = pl.zeros(design.local.shape[0], pl.Int64, eager=True)
        clusters = Clusters(self.gate, self.columns.sites, "site", ids, is_site=True)
        clusters.check(design.shape[1])
        return clusters

    def _check_rows(self) -> None:
        if not (self.gate.has_rows_in_use or self.is_edge_list):
            self.mask()

    def _selection(self) -> RowSelection:
        selection = RowSelection(self.gate, self.columns, self.axis)
        if self._matching is not None:
            selection.kept &= self._matching
        return selection

    def _load(
        self, selection: RowSelection, request: MatrixRequest, dates: Sequence[str] = ()
    ) -> None:
        if request.options.key is not None and self.axis == "columns":
            compare_keys(self.gate, self.columns, request.options.key)
        variables = [*request.predictors, *request.row_variables, *request.groupings]
        if request.cluster and not selection.is_stored(request.cluster):
            variables.append(request.cluster)
        selection.load(variables, self._expanded_conditions(), dates)
        if request.cluster:
            selection.load_ids(request.cluster)

    def _select_rows(self, selection: RowSelection, request: MatrixRequest) -> list[RowCounts]:
        needed = [*request.row_variables, *request.groupings]
        counts = select_rows(selection, request, needed)
        self._cohort.last_use = selection.chosen, selection.kept
        return hide_complements(counts) if self._cohort.steps else counts

    def _expanded_conditions(self) -> list[Expression]:
        own = map(self.columns.derivations.expand, self._conditions)
        return [clause for each in (*self._cohort.conditions(), *own) for clause in clauses(each)]
