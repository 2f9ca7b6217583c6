"""A part's edges, from text or from any table.

Node ids are always text, so `007` and `7` are two nodes. The shares of a text file are cut by bytes
at line ends, so each task parses only its own lines.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataError
from plait.policy import Policy
from plait.readers.edges.text import EdgeText, check_edges, find_columns
from plait.readers.formats import TEXT, find_format
from plait.readers.formats.text import TextFile
from plait.readers.single import read_table
from plait.readers.source import FileSource, Source

_SCHEMA = {"source": pl.String, "target": pl.String, "weight": pl.Float64}


@dataclass(frozen=True)
class Edges:
    """Edge i leads from `nodes[sources[i]]` to `nodes[targets[i]]`. Repeated edges all count.

    `weights` is None where all are 1. `where` names the part, for messages.
    """

    nodes: pl.Series
    sources: NDArray[np.uint32]
    targets: NDArray[np.uint32]
    weights: NDArray[np.float64] | None
    where: str


def number_nodes(ids: pl.Series, nodes: pl.Series) -> NDArray[np.uint32]:
    """The index of each of `ids` among `nodes`, which are distinct and include them all."""
    places = nodes.rename("id").to_frame().with_row_index("place")
    found = ids.rename("id").to_frame().join(places, on="id", how="left", maintain_order="left")
    return found["place"].to_numpy().astype(np.uint32)


def read_edges(source: Source, policy: Policy, weighted: bool = True) -> Edges:
    """This part's edges, with its nodes sorted. Without `weighted`, weights are not looked at."""
    policy.check_row_level(source.site, "node ids")
    edges = pl.concat([pl.DataFrame(schema=_SCHEMA), *_frames(source, policy, weighted)])
    policy.check_rows(source.site, edges.height)
    nodes = pl.concat([edges["source"].unique(), edges["target"].unique()]).unique().sort()
    return Edges(
        nodes.rename("node"),
        number_nodes(edges["source"], nodes),
        number_nodes(edges["target"], nodes),
        None if (edges["weight"] == 1).all() else edges["weight"].to_numpy(),
        source.where,
    )


def _frames(source: Source, policy: Policy, weighted: bool) -> Iterator[pl.DataFrame]:
    policy.check_files(source.site, source.file_names())
    if not (
        isinstance(source, FileSource) and find_format(source.files[0], source.part.read) is TEXT
    ):
        yield _from_table(source, policy, weighted)
        return
    part = source.part
    for file in source.files:
        source.files_read.append(file.name)
        with file.reading():
            data = TextFile(file.path, part.read.encoding, file.where).read()
            text = EdgeText(data, part.read, file.where)
        policy.check_columns(source.site, text.columns(weighted))
        yield from text.frames(part.share, part.shares, weighted)


def _from_table(source: Source, policy: Policy, weighted: bool) -> pl.DataFrame:
    names = list(source.open().names)
    if not names:
        return pl.DataFrame(schema=_SCHEMA)
    if len(names) < 2:
        raise DataError(f"{source.where}: an edge list needs two columns, a source and a target")
    first, second, third = find_columns(names)
    used = {"source": names[first], "target": names[second]}
    if weighted and third is not None:
        used["weight"] = names[third]
    policy.check_columns(source.site, used.values())
    table = read_table(source, types=dict.fromkeys(used.values(), "text"))
    cells = table.select(**{"weight": pl.lit("1")} | {k: table[name] for k, name in used.items()})
    return check_edges(cells.with_row_index("line", 1), f"{source.where}, row")
