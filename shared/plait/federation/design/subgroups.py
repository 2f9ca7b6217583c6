"""The subgroups of a matrix's rows, and its clusters.

A model's sums over a subgroup show as much as a job on those rows alone. So the policy judges each
subgroup as it would that job, and one that fails is not just left out: the sums over all rows, less
those of the other subgroups, would give it away.
"""

from copy import copy

import numpy as np

from plait.arrays import Floats, Mask
from plait.errors import InputError, PolicyError
from plait.federation.design.agree_encoding import in_order
from plait.federation.design.build import DesignMatrix, Subgroup
from plait.federation.design.clusters import Clusters
from plait.federation.design.disclosure import check_block, check_cells, check_variables
from plait.federation.design.encoding import Coded
from plait.federation.design.factors import pool_factors
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.formula.evaluate import take
from plait.policy import refuse

MAX_SUBGROUPS = 200


class RowGrouping:
    """Create it before the matrix is built, which uses up the selection's values."""

    def __init__(self, selection: RowSelection, request: MatrixRequest) -> None:
        self._selection, self._request, self._gate = selection, request, selection.gate
        self._values = dict(selection.values) if request.by else {}

    def add_to(self, design: DesignMatrix) -> None:
        """Collective. Give the matrix its `clusters` and `subgroups`."""
        request, gate = self._request, self._gate
        if request.cluster:
            design.clusters = self._clusters(np.ones(len(design.local), bool), design)
            design.clusters.compare_ids(self._selection.is_identifier(request.cluster))
        if not request.by:
            return
        design.by, design.is_by_site = request.by.label, self._selection.is_site(request.by.label)
        people, was_pooled = gate.people, gate.is_pooled
        groups = self._rows_by_level()
        are_pooled = self._have_enough_sites([rows for _, rows in groups.values()])
        for (name, (size, rows)), is_pooled in zip(groups.items(), are_pooled, strict=True):
            gate.people, gate.is_pooled = people[rows], is_pooled
            try:
                self._check(design, rows, size)
                clusters = self._clusters(rows, design) if request.cluster else None
            except PolicyError as error:
                raise PolicyError(f"subgroup {design.by} = {name}: {error}") from None
            design.subgroups = (*design.subgroups, Subgroup(name, rows, size, clusters, is_pooled))
        gate.people, gate.is_pooled = people, was_pooled

    def _rows_by_level(self) -> dict[str, tuple[int, Mask]]:
        """Each level's pooled number of rows, and its rows here."""
        by, gate, selection = self._request.by, self._gate, copy(self._selection)
        assert by is not None
        selection.values = self._values
        pooled, lumped = pool_factors(selection, [by], {})
        counts = pooled[by]
        if len(counts) > MAX_SUBGROUPS:
            raise InputError(
                f"`by` gives more than {MAX_SUBGROUPS} subgroups; make fewer, as with cut(x, [50])"
            )
        if not gate.policy.allows_levels(len(counts)):
            refuse(gate.site, "max_levels", f"`by` gives over {gate.policy.max_levels} subgroups")
        levels = in_order(by, list(counts))
        coded = Coded(name=by.label, source=by.source, levels=levels, lumps=by in lumped)
        codes = coded.encode(self._values[by])
        named = zip(coded.level_names(), levels, strict=True)
        return {name: (counts[level], codes == at) for at, (name, level) in enumerate(named)}

    def _have_enough_sites(self, groups: list[Mask]) -> list[bool]:
        """Whether each subgroup is spread widely enough to be judged by its pooled counts."""
        gate, sites = self._gate, np.array(self._selection.columns.sites)
        if not gate.is_pooled:
            return [False] * len(groups)
        own = [gate.people.count(rows) >= max(gate.limits.min_rows, 1) for rows in groups]
        flags = np.array(gate.reveal("whether enough rows are in each subgroup", own))
        return [len(set(sites[has_enough])) >= gate.limits.min_sites for has_enough in flags.T]

    def _check(self, design: DesignMatrix, rows: Mask, size: int) -> None:
        request, selection = self._request, copy(self._selection)
        selection.values = {v: take(values, rows) for v, values in self._values.items()}
        self._gate.check_size(int(rows.sum()), design.shape[1], size)
        check_variables(selection, request)
        check_cells(selection, request, design.encoding, are_levels_checked=False)
        beside: list[Floats] = [
            design.label[rows]
            if variable is request.formula.response and design.label is not None
            else np.asarray(selection.values[variable])
            for variable in request.row_variables
        ]
        check_block(self._gate, request, design.encoding, design.local[rows], beside)

    def _clusters(self, rows: Mask, design: DesignMatrix) -> Clusters:
        selection, column = self._selection, self._request.cluster
        assert column is not None
        assert selection.ids is not None
        sites, is_site = selection.columns.sites, selection.is_site(column.label)
        clusters = Clusters(self._gate, sites, column.label, selection.ids.filter(rows), is_site)
        clusters.check(design.shape[1])
        return clusters
