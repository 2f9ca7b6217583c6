"""The commands that use a fitted model. `predict` downloads it, so the new rows stay here."""

import tempfile
from collections.abc import Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.csv_output import to_csv
from plait.errors import InputError
from plait_cli.options import DEFAULT_URL, AsJson, Ca, JobId, Token, Url, connect, flag, with_client
from plait_cli.terminal import number, say, show, show_json, table

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.predict import Model
    from plait.spec.read import ReadOptions

_HEADINGS = {
    "predictions": "prediction",
    "probabilities": "probability",
    "scores": "score",
    "distances": "distance",
    "residuals": "residual",
}


UnknownChoice = StrEnum("UnknownChoice", "error ignore")
Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's id.")]


def predict(
    job: Annotated[
        str, typer.Argument(metavar="JOB", help="A job's id, or a folder that --out has filled.")
    ],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The new rows.", exists=True)],
    read: Annotated[
        str | None,
        flag("--read", "How to read the file, such as '{separator: tab}'.", metavar="YAML"),
    ] = None,
    unknown: Annotated[
        UnknownChoice,
        flag("--unknown", "What to do with a level that the model has not seen."),
    ] = UnknownChoice.error,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Apply a fitted model to a file on this machine, and print a CSV row for each of its rows."""
    from plait import predict as models

    options = _parse_options(read)
    if Path(job).exists() or not job.isalnum():
        model = models.load_model(job)
    else:
        with connect(url, token, ca) as client:
            model = models.load_model(_fetch_artifacts(client, job))
            options = options.over(
                _options_to_reuse(_job_options(client, job), model, file, options)
            )
    outputs = models.predict(model, file, read=options, unknown=unknown.value)  # type: ignore[arg-type]
    if as_json:
        show_json(outputs)
    else:
        show(_as_csv(outputs))
    if lacking := next(iter(outputs.values())).count(None):
        say(f"Warning: {lacking:,} row(s) lack a value that the model needs, and have no outputs")


@with_client
def vector(client: "Client", job_id: JobId, node: Node, as_json: AsJson = False) -> None:
    """Print a node's vector from a finished embedding."""
    cells = client.job(job_id).vector(node)
    if as_json:
        return show_json({"node": node, "vector": cells})
    return show(" ".join(f"{cell:.9g}" for cell in cells))


@with_client
def neighbors(
    client: "Client",
    job_id: JobId,
    node: Node,
    k: Annotated[int, flag("--k", "List this many.", "-k", metavar="N", min=1, max=1000)] = 10,
    as_json: AsJson = False,
) -> None:
    """List the nodes nearest to a node in a finished embedding."""
    nearest = client.job(job_id).neighbors(node, k)
    if as_json:
        return show_json(nearest)
    rows = [(neighbor.node, number(neighbor.similarity, 4)) for neighbor in nearest]
    return show(table([("NODE", "SIMILARITY"), *rows], "<>"))


def _parse_options(text: str | None) -> "ReadOptions":
    import yaml
    from pydantic import ValidationError

    from plait.spec.read import ReadOptions
    from plait.spec.strict import explain

    try:
        return ReadOptions.model_validate(yaml.safe_load(text or "{}"))
    except (yaml.YAMLError, ValidationError) as error:
        why = explain(error) if isinstance(error, ValidationError) else f"not YAML: {error}"
        raise typer.BadParameter(why, param_hint="--read") from None


def _fetch_artifacts(client: "Client", id: str) -> dict[str, bytes]:
    from plait.fitted import MODEL_FILE

    handle = client.job(id)
    if (job := handle.status()).state != "succeeded":
        raise InputError(f"job {id} has no model; it is {job.state}")
    if MODEL_FILE not in (names := [artifact.name for artifact in handle.artifacts()]):
        raise InputError(f"job {id} ran {job.algorithm!r}, which makes no model to predict with")
    with tempfile.TemporaryDirectory() as folder:
        return {name: handle.download(name, folder).read_bytes() for name in names}


def _job_options(client: "Client", id: str) -> "ReadOptions":
    """The `read` of the job's dataset, as it was when the job ran."""
    from plait.spec.read import ReadOptions

    dataset = client.job(id).manifest()["spec"].get("dataset") or {}
    return ReadOptions.model_validate(dataset.get("read") or {})


def _options_to_reuse(
    fitted: "ReadOptions", model: "Model", file: Path, given: "ReadOptions"
) -> "ReadOptions":
    """The job's missing-value markers, and its column names if the file has none of the model's."""
    from plait.predict import input_columns
    from plait.readers import as_source
    from plait.spec.read import ReadOptions

    names = as_source(file, given).open().names
    held = {name.casefold() for name in names}
    if (
        fitted.names
        and not given.names
        and held.isdisjoint(map(str.casefold, input_columns(model)))
    ):
        return ReadOptions(names=fitted.names, header=fitted.header, missing=fitted.missing)
    missing = fitted.missing
    if isinstance(missing, dict):
        held |= {"*", *map(str.casefold, given.names or ())}
        missing = {name: marks for name, marks in missing.items() if name.casefold() in held}
    return ReadOptions(missing=missing)


def _as_csv(outputs: Mapping[str, list[Any]]) -> str:
    headings, columns = zip(*_columns(outputs), strict=True)
    return to_csv(headings, zip(*columns, strict=True)).removesuffix("\n")


def _columns(outputs: Mapping[str, list[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """An output with several values in a row gets a column for each."""
    for name, values in outputs.items():
        if name == "classes":
            continue
        heading = _HEADINGS.get(name, name)
        first = next((value for value in values if value is not None), None)
        if not isinstance(first, list):
            yield heading, values
            continue
        classes = outputs.get("classes") if name == "probabilities" else None
        for at in range(len(first)):
            suffix = classes[at] if classes else at + 1
            yield f"{heading}_{suffix}", [row and row[at] for row in values]
