"""What a dataset holds: its schema and map, how it was read, and how its sites differ."""

from typing import Any

from plait import Task, algorithm
from plait.errors import InputError
from plait.federation import FederationMap
from plait.fields import Params


class InspectParams(Params):
    """There are none."""


@algorithm("inspect", params=InspectParams, secure=True)
def inspect(task: Task, params: InspectParams) -> dict[str, Any]:
    """Show a dataset's columns and types, its federation map and how its files were read."""
    task.data.judge_per_site()  # The result gives each part's size.
    if task.data.any(task.data.is_edge_list):
        return _edge_list(task)
    columns = task.data.columns
    found = {
        "schema": columns.schema(),
        "map": task.data.map.model_dump(mode="json"),
        "parts": columns.detected(),
    }
    comparison = task.data.compare_sites()
    return found if comparison is None else found | {"comparison": comparison}


def _edge_list(task: Task) -> dict[str, Any]:
    """The edges as a table's rows. It has the column `weight` if some weight is not 1."""
    if task.data.axis != "rows":
        raise InputError("each part of an edge list holds whole edges, so `axis` must be rows")
    edges = task.data.edges()
    own = {"site": task.data.site, "rows": len(edges.sources), "nodes": len(edges.nodes)}
    parts = task.data.reveal("the numbers of edges and nodes", own)
    is_weighted = task.data.any(edges.weights is not None)
    types = {"source": "text", "target": "text"} | ({"weight": "number"} if is_weighted else {})
    rows, sites = [part["rows"] for part in parts], [part["site"] for part in parts]
    return {
        "schema": [{"name": name, "type": type} for name, type in types.items()],
        "map": FederationMap.split(0, rows, len(types), sites).model_dump(mode="json"),
        "parts": parts,
    }
