"""The command that finds out why something does not work."""

from pathlib import Path
from typing import Annotated

import typer

from plait_cli.options import DEFAULT_URL, AsJson, Ca, RouteChoice, RouteFlag, Token, Url, flag
from plait_cli.terminal import plain, show, show_json


def doctor(
    site: Annotated[
        str | None, flag("--site", "Check that the token serves this site.", metavar="NAME")
    ] = None,
    data: Annotated[Path | None, flag("--data", "Check a data folder.", metavar="DIR")] = None,
    policy: Annotated[str | None, flag("--policy", "Check a policy.", metavar="POLICY")] = None,
    redis_url: Annotated[
        str | None, flag("--redis-url", "By default the coordinator tells it.", metavar="URL")
    ] = None,
    route: RouteFlag = RouteChoice.auto,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Check, from here, the coordinator, the token, Redis and a site's data."""
    from plait.transport.urls import check_url
    from plait_cli import checks

    if redis_url:
        check_url(redis_url)
    findings = list(checks.check_cluster(url, token, ca, site, redis_url, route.value))
    findings += [checks.check_data(data)] if data else []
    findings += [checks.check_policy(policy)] if policy else []
    if as_json:
        show_json([finding._asdict() for finding in findings])
    for finding in [] if as_json else findings:
        show(f"{finding.verdict:8}{finding.check:13}{plain(finding.detail)}")
        if finding.mend:
            show(f"{'':21}Mend: {plain(finding.mend)}.")
    if any(finding.verdict == "failed" for finding in findings):
        raise typer.Exit(1)
