"""The commands for registered datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plait.errors import DataError
from plait_cli.options import AsJson, with_client
from plait_cli.terminal import say, show, show_json, table

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.api.schemas import Dataset

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The dataset's name.")]
File = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="A dataset, or a job that has one.", exists=True, dir_okay=False
    ),
]


@app.callback(invoke_without_command=True)
@with_client
def datasets(client: "Client", as_json: AsJson = False) -> None:
    """List the registered datasets, or add, show or remove one."""
    if as_json:
        return show_json(client.datasets())
    rows = [
        (each.name, each.state, ", ".join(dict.fromkeys(p["site"] for p in each.spec["parts"])))
        for each in client.datasets()
    ]
    return show(table([("NAME", "STATE", "SITES"), *rows]))


@app.command()
@with_client
def add(client: "Client", name: Name, file: File, as_json: AsJson = False) -> None:
    """Register a dataset, and show it once the sites have inspected it."""
    from plait_cli.job_file import read_document
    from plait_cli.progress import watch

    document = read_document(file)
    dataset = client.put_dataset(name, document.get("dataset", document))
    say(f"job {dataset.job}")
    watch(client.job(dataset.job).follow())
    _describe(client.dataset(name, wait=10), as_json)


@app.command("show")
@with_client
def show_dataset(client: "Client", name: Name, as_json: AsJson = False) -> None:
    """Show a dataset's columns and parts, and where its sites differ."""
    _describe(client.dataset(name), as_json)


@app.command()
@with_client
def remove(client: "Client", name: Name) -> None:
    """Forget a dataset. Its files stay where they are."""
    client.delete_dataset(name)


def _describe(dataset: "Dataset", as_json: bool) -> None:
    from plait_cli.results import render

    document = dataset.model_dump(mode="json", by_alias=True)
    if as_json:
        show_json(document)
    else:
        for piece in document["map"]["pieces"] if document["map"] else ():
            piece |= {axis: "{} to {}".format(*piece[axis]) for axis in ("rows", "columns")}
        fields = ("name", "state", "schema", "map", "comparison", "flow")
        show(render("inspect", {key: document[key] for key in fields if document[key] is not None}))
    if dataset.state == "failed":
        raise DataError(f"dataset {dataset.name!r} cannot be used: {dataset.error}")
