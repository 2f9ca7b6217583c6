"""Ways to split a table between ranks, and to run on the parts."""

from itertools import pairwise

from hypothesis import strategies as st

from plait.federation import FederatedTable
from plait.policy import OPEN
from plait.readers import MemorySource
from tests.support.ranks import run_ranks


def cuts(length):
    """Bounds of one to four parts. Empty parts and parts of one are frequent."""
    bound = st.sampled_from([0, 1, length - 1, length]) | st.integers(0, length)
    return st.lists(bound, max_size=3).map(lambda inner: [0, *sorted(inner), length])


def split(table, bounds):
    return [table[begin:end] for begin, end in pairwise(bounds)]


def on_tables(url, parts, body, *, axis="rows", policy=OPEN):
    """What `body(table)` gives at each rank. The sites are called a, b, c and so on."""

    def run(group):
        source = MemorySource(parts[group.rank], chr(ord("a") + group.rank))
        return body(FederatedTable(group, source, policy, axis))

    return run_ranks(url, len(parts), run, timeout=20)
