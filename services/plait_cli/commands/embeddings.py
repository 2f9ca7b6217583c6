"""The commands that look into a finished embedding."""

from typing import Annotated

import typer

from plait_cli.options import DEFAULT_URL, AsJson, Ca, JobId, Token, Url, connect, flag
from plait_cli.terminal import number, show, show_json, table

Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's id.")]


def vector(
    job_id: JobId,
    node: Node,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Print a node's vector from a finished embedding."""
    with connect(url, token, ca) as client:
        cells = client.job(job_id).vector(node)
    if as_json:
        show_json({"node": node, "vector": cells})
    else:
        show(" ".join(f"{cell:.9g}" for cell in cells))


def neighbors(
    job_id: JobId,
    node: Node,
    k: Annotated[int, flag("--k", "List this many.", "-k", metavar="N", min=1, max=1000)] = 10,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """List the nodes nearest to a node in a finished embedding."""
    with connect(url, token, ca) as client:
        nearest = client.job(job_id).neighbors(node, k)
    if as_json:
        show_json([neighbor.model_dump(mode="json") for neighbor in nearest])
    else:
        rows = [(neighbor.node, number(neighbor.similarity, 4)) for neighbor in nearest]
        show(table([("NODE", "SIMILARITY"), *rows], "<>"))
