"""The commands that show what a cluster offers."""

from plait_cli.options import DEFAULT_URL, AsJson, Ca, Token, Url, connect
from plait_cli.terminal import show, show_json, table


def workers(
    as_json: AsJson = False, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None
) -> None:
    """List the workers, by site."""
    with connect(url, token, ca) as client:
        found = sorted(client.workers(), key=lambda worker: (worker.site, worker.id))
    if as_json:
        show_json([worker.model_dump(mode="json") for worker in found])
        return
    rows = [
        (each.site, each.id, each.state, f"{each.busy}/{each.slots}", each.policy, each.host)
        for each in found
    ]
    show(table([("SITE", "ID", "STATE", "BUSY", "POLICY", "HOST"), *rows], "<<<>"))


def algorithms(
    as_json: AsJson = False, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None
) -> None:
    """List the algorithms that the workers have. --json adds their params."""
    with connect(url, token, ca) as client:
        found = client.algorithms()
    if as_json:
        show_json([algorithm.model_dump(mode="json") for algorithm in found])
        return
    rows = [(each.name, each.version, ", ".join(each.sites), each.summary) for each in found]
    show(table([("NAME", "VERSION", "SITES", "SUMMARY"), *rows]))
