"""The commands that enrol sites and keep tokens."""

import shlex
from enum import StrEnum
from typing import Annotated

import typer

from plait_cli.options import DEFAULT_URL, AsJson, Ca, Token, Url, connect, flag, hands_on
from plait_cli.terminal import say, show, show_json, table

sites_app = typer.Typer()
tokens_app = typer.Typer()

SiteName = Annotated[str, typer.Argument(metavar="NAME", help="The site's name.")]
TokenName = Annotated[str, typer.Argument(metavar="NAME", help="Whose token it is.")]


class Role(StrEnum):
    ADMIN = "admin"
    ANALYST = "analyst"
    READER = "reader"
    SITE = "site"


@sites_app.callback(invoke_without_command=True)
def sites(
    context: typer.Context,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """List the sites, or add or remove one."""
    if hands_on(context):
        return
    with connect(url, token, ca) as client:
        found = client.sites()
    if as_json:
        show_json([site.model_dump(mode="json") for site in found])
        return
    rows = [(site.name, site.workers, ", ".join(site.tokens)) for site in found]
    show(table([("NAME", "WORKERS", "TOKENS"), *rows], "<>"))


@sites_app.command("add")
def add_site(
    name: SiteName,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Enrol a site, and print the one command that it runs."""
    with connect(url, token, ca) as client:
        enrolment = client.add_site(name)
    address = enrolment.url or client.url
    words = ["plait", "worker", "--url", address, "--site", name, "--data", "."]
    if ca is not None:
        words += ["--ca", str(ca.absolute())]
    # In a variable the token stays out of the list of processes.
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
def remove_site(name: SiteName, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None) -> None:
    """Revoke a site's tokens, drop its workers and forget it."""
    with connect(url, token, ca) as client:
        client.remove_site(name)
    say(f"Site {name!r} is removed.")


@tokens_app.callback(invoke_without_command=True)
def tokens(
    context: typer.Context,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """List the tokens, or add or revoke one."""
    if hands_on(context):
        return
    with connect(url, token, ca) as client:
        found = client.tokens()
    if as_json:
        show_json([each.model_dump(mode="json") for each in found])
        return
    rows = [(t.name, t.role, t.site or "", f"{t.created_at:%Y-%m-%d}") for t in found]
    show(table([("NAME", "ROLE", "SITE", "MADE"), *rows]))


@tokens_app.command("add")
def add_token(
    name: TokenName,
    role: Annotated[Role, flag("--role", "What the token may do.")] = Role.ANALYST,
    site: Annotated[
        str | None, flag("--site", "With --role site, the site.", metavar="NAME")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Make a token and print it. It is shown only now."""
    with connect(url, token, ca) as client:
        show(client.add_token(name, role.value, site).token)


@tokens_app.command("revoke")
def revoke_token(
    name: TokenName, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None
) -> None:
    """Revoke a token, at once."""
    with connect(url, token, ca) as client:
        client.revoke_token(name)
    say(f"Token {name!r} is revoked.")
