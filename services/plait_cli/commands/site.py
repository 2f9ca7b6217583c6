"""The commands that a site runs on its own files: its key, and its decisions on jobs."""

import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.errors import InputError
from plait_cli.options import AsJson, SiteState, flag
from plait_cli.terminal import say, show, show_json, table

if TYPE_CHECKING:
    from plait_worker.approvals import Approvals, Request

Site = Annotated[
    str | None, flag("--site", "Needed only if several sites share the folder.", metavar="NAME")
]
RequestId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its digest.")]


def key(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The key's file.", dir_okay=False)],
) -> None:
    """Make a site's key if there is none, and print its public half."""
    from plait.secure import format_public_key, load_or_create_key

    show(format_public_key(load_or_create_key(file)))


def approvals(
    everything: Annotated[bool, flag("--all", "Also list the jobs that no longer wait.")] = False,
    site: Site = None,
    state: SiteState = None,
    as_json: AsJson = False,
) -> None:
    """At a site, list the jobs that wait for its approval."""
    found = [
        _document(each.site, request)
        for each in _sites(state, site)
        for request in each.requests()
        if everything or request.state == "waiting"
    ]
    if as_json:
        show_json(found)
    elif found:
        show("\n\n".join(map(_describe, found)))
    else:
        say("No job waits for approval.")


def approve(id: RequestId, site: Site = None, state: SiteState = None) -> None:
    """At a site, let a job run."""
    _decide(id, site, state, is_approved=True)


def reject(id: RequestId, site: Site = None, state: SiteState = None) -> None:
    """At a site, refuse a job."""
    _decide(id, site, state, is_approved=False)


def _decide(id: str, site: str | None, state: Path | None, is_approved: bool) -> None:
    found = [(each, request) for each in _sites(state, site) if (request := each.find(id))]
    if not found:
        raise InputError(f"no job {id!r} has asked for approval here; see `plait approvals --all`")
    if len(found) > 1:
        names = ", ".join(each.site for each, _ in found)
        raise InputError(f"the job has asked several sites here ({names}); name one with --site")
    [(approvals, request)] = found
    approvals.decide(request.digest, is_approved)
    decided = request._replace(state="approved" if is_approved else "rejected")
    show(_describe(_document(approvals.site, decided)))


def _sites(state: Path | None, site: str | None) -> list["Approvals"]:
    from plait_worker.approvals import Approvals
    from plait_worker.site_database import SUFFIX, SiteDatabase, default_state_folder

    folder = state or default_state_folder()
    names = sorted(path.name.removesuffix(SUFFIX) for path in folder.glob(f"*{SUFFIX}"))
    if not (names := [name for name in names if site in (None, name)]):
        whose = "a site" if site is None else f"site {site!r}"
        raise InputError(
            f"{folder} has no decisions of {whose}; run this as the worker's user, with its --state"
        )
    return [Approvals(SiteDatabase(folder, name)) for name in names]


def _document(site: str, request: "Request") -> dict[str, Any]:
    review = request.review
    return {
        "id": review.job,
        "site": site,
        "state": request.state,
        "digest": request.digest,
        "asked_at": datetime.fromtimestamp(request.asked_at).astimezone().isoformat(" ", "seconds"),
        "submitted_by": review.submitted_by,
        "note": request.note,
        **review.terms.model_dump(mode="json", exclude_none=True),
    }


def _describe(job: dict[str, Any]) -> str:
    """Every value is on one line, whole, so that a job's text cannot pose as another field."""
    from plait_worker.approvals import SHORT_DIGEST

    def quoted(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    def part(read: dict[str, Any], shares: int, **rest: Any) -> str:
        place = f"source {quoted(rest['source'])}" if "source" in rest else quoted(rest.get("path"))
        options = f", read with {quoted(read)}" if read else ""
        steps = rest.get("harmonising", {}).items()
        options += "".join(f", {name} {quoted(step)}" for name, step in steps if step)
        return place + options + (f", in {shares} shares" if shares > 1 else "")

    rows = [
        ("job", job["id"]),
        ("state", f"{job['state']} at {job['site']}"),
        ("digest", job["digest"][:SHORT_DIGEST]),
        ("asked", job["asked_at"]),
        ("submitted by", job["submitted_by"]),
        ("algorithm", job["algorithm"]),
        *(("param", f"{quoted(name)}: {quoted(value)}") for name, value in job["params"].items()),
        *(("upload", f"{name}, SHA-256 {digest}") for name, digest in job["files"].items()),
        *(("part", part(**each)) for each in job["parts"]),
        ("sites", ", ".join(job["sites"]) or "any"),
        ("split by", job["axis"]),
        ("sums", job["sums"]),
        ("seed", job["seed"]),
        *([("note", job["note"])] if job["note"] else []),
    ]
    return table(rows)
