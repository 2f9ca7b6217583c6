"""How a policy judges a model that is fitted to some rows of a matrix and scored on others.

The training rows are judged as a job on them would be. Only scores are summed over the held-out
rows, but the tasks can subtract the training sums from those of all rows. Where that would show a
site's own sums, or a site forbids small differences, the held-out rows' levels are judged too.
"""

from functools import partial

import numpy as np

from plait.arrays import Block, Floats, Mask, is_sparse
from plait.federation.design.disclosure import Column, check_exceptions, column_of
from plait.federation.design.encoding import Encoding
from plait.federation.pooling.gate import Gate


def check_sizes(gate: Gate, kept: Mask, training: Mask, held_out: Mask, parameters: int) -> None:
    """Collective. `kept` marks the part's rows in use, and the other masks cover only those."""
    counts = gate.judged([gate.people.count(rows) for rows in (training, held_out)])
    for count in counts:
        gate.policy.check_rows(gate.site, count, pooled=gate.is_pooled)
    gate.policy.check_parameters(gate.site, parameters, counts[0], pooled=gate.is_pooled)
    if gate.check_rows:
        rows = kept.copy()
        rows[kept] = training
        gate.check_rows(rows, {})


def check_levels(gate: Gate, encoding: Encoding, block: Block, label: Floats, rows: Mask) -> None:
    """Collective. Refuse a level, or exceptions to a number, that only a few of `rows` have."""
    if gate.limits.min_level_count <= 1:
        return
    assert encoding.label is not None
    people, counts = gate.people[rows], {}
    numbers: list[Column] = []
    if encoding.label.levels is None:
        numbers.append((encoding.label.name, partial(np.compress, rows, label)))
    else:
        classes = label[rows].astype(np.intp)
        counts[encoding.label.name] = people.by_label(classes, len(encoding.label.levels))
    terms = [] if encoding.is_compact else list(zip(encoding.terms, encoding.widths(), strict=True))
    block, begin = block.tocsc() if terms and is_sparse(block) else block, int(encoding.intercept)

    def values(column: int) -> Floats:
        return column_of(block, column)[rows]

    for term, width in terms:
        variables = [encoding.variables[at] for at, _ in term]
        name, end = ":".join(variable.name for variable in variables), begin + width
        if all(variable.levels is not None for variable in variables):
            # A row has a 1 in one of the columns, or in none if it has the reference level.
            levels = (block[:, begin:end] @ np.arange(1.0, width + 1))[rows].astype(np.intp)
            counts[name] = people.by_label(levels, width + 1)
        else:
            numbers += [(name, partial(values, column)) for column in range(begin, end)]
        begin = end
    gate.check_counts(counts)
    everyone, gate.people = gate.people, people
    try:
        check_exceptions(gate, numbers)
    finally:
        gate.people = everyone
