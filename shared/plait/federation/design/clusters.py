"""Clusters of rows, such as a patient's visits. Their ids stay at the site.

A cluster lies within one site, so equal ids at two sites are two clusters. Where a site has several
parts, its first rank adds up what the others hold of each cluster.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl

from plait.arrays import Floats
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.people import draw_by_id
from plait.policy import refuse

_SAMPLE = 100


class Clusters:
    """Collective. `codes` numbers the clusters of this part's rows from 0 up to `held`.

    `count` is the number of clusters at all sites.
    """

    def __init__(
        self, gate: Gate, sites: Sequence[str], name: str, ids: pl.Series, is_site: bool = False
    ) -> None:
        self._gate, self.name, self._is_site = gate, name, is_site
        self.codes = (ids.rank("dense").cast(pl.Int64) - 1).to_numpy() if len(ids) else np.arange(0)
        own = ids.unique().sort()
        self.held, self._own = len(own), own
        self._firsts = [sites.index(site) for site in sites]
        if not is_site and sites.count(gate.site) > 1:
            if not gate.policy.row_level:
                reason = "a cluster may lie in several of the site's parts; make them one part"
                refuse(gate.site, "row_level", reason)
            gate.disclose("the clusters of a site's parts, to one another")
        parts = [pl.Series(part, dtype=own.dtype) for part in self._collect(own.to_list)]
        self._ids = pl.concat(parts).unique().sort() if parts else own
        self._places = [self._ids.search_sorted(part).to_numpy() for part in parts]
        if self._firsts[gate.rank] != gate.rank:
            self._ids = own.clear()
        self.count = int(gate.sum(np.array([len(self._ids)]))[0])

    def whole(self, sums: Floats) -> Floats:
        """Collective. From this part's sums for each cluster, those of some whole clusters.

        Each cluster is then at exactly one rank.
        """
        parts = self._collect(lambda: sums)
        if not parts:
            return sums[: len(self._ids)]
        totals = np.zeros((len(self._ids), *sums.shape[1:]))
        for places, part in zip(self._places, parts, strict=True):
            totals[places] += part
        return totals

    def draw(self, key: bytes) -> Floats:
        """A uniform number for each of this part's rows, which follows from `key` and its id."""
        return np.asarray(draw_by_id(self._own.cast(pl.String), key)[self.codes])

    @property
    def spans_parts(self) -> bool:
        """Whether some site has several parts, so that `whole` and `shared` send."""
        return len(set(self._firsts)) < len(self._firsts)

    def shared(self, sums: Floats) -> Floats:
        """Collective. From this part's sums for each cluster, those of the same clusters whole."""
        if not self.spans_parts:
            return sums
        gate, totals = self._gate, self.whole(sums)
        for first in dict.fromkeys(f for rank, f in enumerate(self._firsts) if rank != f):
            pieces = None
            if first == gate.rank:
                places = iter(self._places)
                pieces = [totals[next(places)] if f == first else None for f in self._firsts]
            piece = gate.scatter("sums by cluster, to another part of the site", pieces, first)
            sums = sums if piece is None else piece
        return sums

    def check(self, parameters: int) -> None:
        """Collective. The products of a few clusters' sums give those sums away.

        So unless the clusters are as many as rows would have to be, each needs `min_rows` rows.
        """
        gate, policy = self._gate, self._gate.policy
        count = self.count if gate.is_pooled else self.held
        limit = policy.max_parameters_per_row
        if policy.allows_rows(count) and (limit is None or parameters <= limit * count):
            return
        if not all(map(policy.allows_rows, gate.people.by_label(self.codes, self.held))):
            reason = (
                f"{self.name!r} has few clusters for a model of this size, and one of them has "
                f"fewer than {policy.min_rows} {'people' if policy.unit else 'rows'}; "
                "use fewer terms, or leave out the small clusters"
            )
            refuse(gate.site, "min_rows", reason)

    def compare_ids(self, is_identifier: bool) -> None:
        """Collective. Look for each site's lowest ids at the others, where the policies allow.

        A column with one and the same value everywhere then counts as a single cluster.
        """
        gate = self._gate
        if self._is_site or len(set(self._firsts)) == 1:
            return
        if gate.any(is_identifier or not (gate.is_pooled or gate.policy.row_level)):
            return
        sample = self._ids.head(_SAMPLE).to_list()
        if gate.is_pooled:
            [counts] = gate.tally([dict.fromkeys(sample, 1)], named=False)
        else:
            digests = sorted(sha256(ascii(each).encode()).digest()[:8] for each in sample)
            parts = gate.reveal("digests of some clusters' ids", digests, row_level=True)
            counts = Counter(digest for part in parts for digest in part)
        if list(counts.values()) == [self.count]:
            self.count = 1
        elif any(count > 1 for count in counts.values()):
            gate.warn(
                f"some values of {self.name!r} occur at several sites, and count as another "
                "cluster at each; if they are one cluster, the standard errors are wrong, and "
                "its rows must be kept at one site"
            )

    def _collect(self, own: Callable[[], Any]) -> list[Any]:
        """At the first rank of a site with several, what each of them gives. Otherwise nothing."""
        gate, found = self._gate, []
        for rank, first in enumerate(self._firsts):
            if rank != first:
                value = own() if rank == gate.rank else None
                pieces = [value if at == first else None for at in range(gate.size)]
                what = "sums by cluster, to another part of the site"
                piece = gate.scatter(what, pieces if rank == gate.rank else None, rank)
                found += [piece] * (gate.rank == first)
        return [own(), *found] if found else []
