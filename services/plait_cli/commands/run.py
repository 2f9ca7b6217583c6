"""The commands that wait for a job and print its result."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.errors import InputError
from plait_cli.options import DEFAULT_URL, AsJson, Ca, JobId, Token, Url, connect, flag, with_client
from plait_cli.terminal import plain, say, show, show_json

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.api.handle import JobHandle

Out = Annotated[
    Path | None, flag("--out", "Save the job's artifacts here.", metavar="DIR", file_okay=False)
]
Detach = Annotated[bool, flag("--detach", "Print the job's id and do not wait.")]


def run(
    job: Annotated[
        Path,
        typer.Argument(metavar="JOB", help="A YAML or JSON file.", exists=True, dir_okay=False),
    ],
    local: Annotated[
        bool, flag("--local", "Use a throwaway cluster that reads from the job file's folder.")
    ] = False,
    policy: Annotated[
        str | None,
        flag("--policy", "With --local: open (the default), guarded or a file.", metavar="POLICY"),
    ] = None,
    as_json: AsJson = False,
    out: Out = None,
    detach: Detach = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Submit a job, show its progress and print its result."""
    if policy is not None and not local:
        raise typer.BadParameter("needs --local: each site sets its own", param_hint="--policy")
    if detach and local:
        raise typer.BadParameter("a --local cluster ends with this command", param_hint="--detach")
    _make_folder(out, detach)

    from plait_cli.job_file import read_document

    document = read_document(job)
    if local:
        with _local_job(document, job.absolute().parent, policy or "open") as handle:
            _show_result(handle, as_json, out)
    else:
        with connect(url, token, ca) as client:
            _wait_or_detach(client.submit(document), as_json, out, detach)


@with_client
def resume(
    client: "Client",
    job_id: JobId,
    as_json: AsJson = False,
    out: Out = None,
    detach: Detach = False,
    settings: Annotated[
        list[str] | None, flag("--set", "Change a param, as in rounds=50.", metavar="NAME=VALUE")
    ] = None,
    add: Annotated[
        list[str] | None, flag("--add-site", "Add a site and its data.", metavar="SITE=PATH")
    ] = None,
    drop: Annotated[
        list[str] | None, flag("--drop-site", "Go on without a site.", metavar="SITE")
    ] = None,
) -> None:
    """Go on with a failed or cancelled job from its last checkpoint.

    A job that trains a model in rounds may have succeeded, and may get other params and sites.
    """
    from plait_cli.job_file import read_value

    params = {name: read_value(text) for name, text in _pairs("--set", settings)}
    parts = [{"site": site, "path": path} for site, path in _pairs("--add-site", add)]
    _make_folder(out, detach)
    resumed = client.job(job_id).resume(params, add=parts, drop=drop or ())
    _wait_or_detach(resumed, as_json, out, detach)


def _pairs(option: str, given: list[str] | None) -> Iterator[tuple[str, str]]:
    for text in given or ():
        name, _, value = text.partition("=")
        if not (name and value):
            raise typer.BadParameter(f"{text!r} needs a name, = and a value", param_hint=option)
        yield name, value


@with_client
def checkpoint(
    client: "Client",
    job_id: JobId,
    out: Annotated[Path, flag("--out", "Save the model here.", metavar="DIR", file_okay=False)],
) -> None:
    """Save the model so far of a job that trains in rounds."""
    for path in client.job(job_id).checkpoint(out):
        say(f"saved {path}")


@with_client
def result(client: "Client", job_id: JobId, as_json: AsJson = False, out: Out = None) -> None:
    """Print a job's result, once it has ended."""
    _make_folder(out, detach=False)
    _show_result(client.job(job_id), as_json, out)


def _make_folder(out: Path | None, detach: bool) -> None:
    """Make the folder now, so that a bad one is reported before the job runs for hours."""
    if out is None:
        return
    if detach:
        raise typer.BadParameter("use `plait result ID --out DIR` later", param_hint="--out")
    out.mkdir(parents=True, exist_ok=True)


@contextmanager
def _local_job(document: dict[str, Any], folder: Path, policy: str) -> Iterator["JobHandle"]:
    from plait_cli.local import LocalCluster, sites_for

    algorithm = plain(str(document.get("algorithm")))[:200]
    # Imports take most of a small job's time, so they start before the job is even validated.
    with LocalCluster(policy=policy, only_algorithm=algorithm) as cluster:
        from plait.spec.job import files_named, parse_job

        spec = parse_job(document)
        operands = {name: folder / name for name in files_named(spec.params)}
        for path in operands.values():
            if not path.is_file():
                raise InputError(f"params name the file {path.name!r}, which is not in {folder}")
        cluster.start(sites_for(spec, folder))
        for name, path in operands.items():
            cluster.client.put_file(name, path)
        yield cluster.client.submit(spec)


def _wait_or_detach(handle: "JobHandle", as_json: bool, out: Path | None, detach: bool) -> None:
    if detach:
        show(json.dumps({"id": handle.id}) if as_json else handle.id)
        return
    try:
        say(f"job {handle.id}")
        _show_result(handle, as_json, out)
    except KeyboardInterrupt:
        say(f"The job goes on. See `plait result {handle.id}` or `plait cancel {handle.id}`.")
        raise


def _show_result(handle: "JobHandle", as_json: bool, out: Path | None) -> None:
    from plait_cli.progress import watch
    from plait_cli.results import render

    job = watch(handle.follow())
    if job.state == "succeeded" and job.sums:
        say(f"sums: {job.sums}")
    for warning in job.warnings:
        say(f"Warning: {plain(warning)}")
    if job.error is not None and job.error.traceback:
        say(job.error.traceback.rstrip())
    document = handle.result_bytes()
    if not as_json:
        show(render(job.algorithm, json.loads(document)))
    elif sys.stdout.isatty():
        show_json(json.loads(document))
    else:
        # Exactly the bytes whose SHA-256 is in the manifest.
        sys.stdout.buffer.write(document)
        sys.stdout.buffer.flush()
    if out is not None:
        for artifact in handle.artifacts():
            say(f"saved {handle.download(artifact.name, out)}")
