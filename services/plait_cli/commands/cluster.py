"""The commands for a cluster's workers, algorithms, sites and tokens."""

import shlex
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from plait_cli.options import DEFAULT_URL, AsJson, Ca, Token, Url, connect, flag, with_client
from plait_cli.terminal import say, show, show_json, table

if TYPE_CHECKING:
    from plait.api.client import Client

sites_app = typer.Typer()
tokens_app = typer.Typer()

SiteName = Annotated[str, typer.Argument(metavar="NAME", help="The site's name.")]
TokenName = Annotated[str, typer.Argument(metavar="NAME", help="Whose token it is.")]
RoleChoice = StrEnum("RoleChoice", "admin analyst reader site")
Role = Annotated[RoleChoice, flag("--role", "What the token may do.")]
TokenSite = Annotated[str | None, flag("--site", "With --role site, the site.", metavar="NAME")]
ExpiresIn = Annotated[
    float | None, flag("--expires-in", "By default the token never expires.", metavar="DAYS")
]
MaxRequests = Annotated[
    int | None, flag("--max-requests", "Its own limit on requests in a second.", metavar="N", min=1)
]
MaxQueuedJobs = Annotated[
    int | None, flag("--max-queued-jobs", "Its own limit on queued jobs.", metavar="N", min=1)
]


@with_client
def workers(client: "Client", as_json: AsJson = False) -> None:
    """List the workers, by site."""
    found = sorted(client.workers(), key=lambda worker: (worker.site, worker.id))
    if as_json:
        return show_json(found)
    rows = [
        (w.site, w.id, w.state, f"{w.busy}/{w.slots}", w.policy, w.host, w.route) for w in found
    ]
    return show(table([("SITE", "ID", "STATE", "BUSY", "POLICY", "HOST", "ROUTE"), *rows], "<<<>"))


@with_client
def algorithms(client: "Client", as_json: AsJson = False) -> None:
    """List the algorithms that the workers have. --json adds their params."""
    if as_json:
        return show_json(client.algorithms())
    rows = [(a.name, a.version, ", ".join(a.sites), a.summary) for a in client.algorithms()]
    return show(table([("NAME", "VERSION", "SITES", "SUMMARY"), *rows]))


@sites_app.callback(invoke_without_command=True)
@with_client
def sites(client: "Client", as_json: AsJson = False) -> None:
    """List the sites, or add or remove one."""
    if as_json:
        return show_json(client.sites())
    rows = [(site.name, site.workers, ", ".join(site.tokens)) for site in client.sites()]
    return show(table([("NAME", "WORKERS", "TOKENS"), *rows], "<>"))


@sites_app.command("add")
def add_site(
    name: SiteName,
    expires_in: ExpiresIn = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Enrol a site, and print the one command that it runs."""
    with connect(url, token, ca) as client:
        enrolment = client.add_site(name, expires_in_days=expires_in)
    address = enrolment.url or client.url
    words = ["plait", "worker", "--url", address, "--site", name, "--data", "."]
    if ca is not None:
        words += ["--ca", str(ca.absolute())]
    # Unlike a flag, a variable does not show in the list of processes.
    command = f"PLAIT_TOKEN={enrolment.token} {shlex.join(words)}"
    if as_json:
        show_json(enrolment.model_dump() | {"url": address, "command": command})
        return
    copy = f", with --ca naming its copy of {ca.name}" if ca else ""
    say(f"Site {name!r} runs this in its data folder{copy}. The token is shown only now.")
    show(command)
    if not address.startswith("https://"):
        say("This address has no TLS: use it only on a network that you trust.")


@sites_app.command("remove")
@with_client
def remove_site(client: "Client", name: SiteName) -> None:
    """Revoke a site's tokens, drop its workers and forget it."""
    client.remove_site(name)
    say(f"Site {name!r} is removed.")


@tokens_app.callback(invoke_without_command=True)
@with_client
def tokens(client: "Client", as_json: AsJson = False) -> None:
    """List the tokens, or add or revoke one."""
    from plait.api.schemas import expiry_warning

    found = client.tokens()
    for token in found:
        if warning := expiry_warning(token.expires_at):
            say(f"Warning: the token {token.name!r} {warning}.")
    if as_json:
        return show_json(found)
    rows = [
        (
            t.name,
            t.role,
            t.site or "",
            t.created_at.date(),
            t.expires_at.date() if t.expires_at else "never",
        )
        for t in found
    ]
    return show(table([("NAME", "ROLE", "SITE", "MADE", "EXPIRES"), *rows]))


@tokens_app.command("add")
@with_client
def add_token(
    client: "Client",
    name: TokenName,
    role: Role = RoleChoice.analyst,
    site: TokenSite = None,
    expires_in: ExpiresIn = None,
    max_requests: MaxRequests = None,
    max_queued_jobs: MaxQueuedJobs = None,
) -> None:
    """Make a token and print it. It is shown only now."""
    made = client.add_token(
        name,
        role.value,  # type: ignore[arg-type]
        site,
        expires_in_days=expires_in,
        max_requests=max_requests,
        max_queued_jobs=max_queued_jobs,
    )
    show(made.token)


@tokens_app.command("revoke")
@with_client
def revoke_token(client: "Client", name: TokenName) -> None:
    """Revoke a token, at once."""
    client.revoke_token(name)
    say(f"Token {name!r} is revoked.")
