"""The commands that keep named datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plait.errors import DataError
from plait_cli.options import DEFAULT_URL, AsJson, Ca, Token, Url, connect, hands_on
from plait_cli.terminal import say, show, show_json, table

if TYPE_CHECKING:
    from plait.api.schemas import Dataset

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The dataset's name.")]


@app.callback(invoke_without_command=True)
def datasets(
    context: typer.Context,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """List the registered datasets, or add, show or remove one."""
    if hands_on(context):
        return
    with connect(url, token, ca) as client:
        found = client.datasets()
    if as_json:
        show_json([dataset.model_dump(mode="json", by_alias=True) for dataset in found])
        return
    rows = [(each.name, each.state, ", ".join(_sites(each))) for each in found]
    show(table([("NAME", "STATE", "SITES"), *rows]))


@app.command()
def add(
    name: Name,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A dataset, or a job that has one.", exists=True, dir_okay=False
        ),
    ],
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Register a dataset, and show it once the sites have inspected it."""
    from plait_cli.job_file import read_document
    from plait_cli.progress import watch

    document = read_document(file)
    with connect(url, token, ca) as client:
        dataset = client.put_dataset(name, document.get("dataset", document))
        say(f"job {dataset.job}")
        watch(client.job(dataset.job).follow())
        _describe(client.dataset(name, wait=10), as_json)


@app.command("show")
def show_dataset(
    name: Name, as_json: AsJson = False, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None
) -> None:
    """Show a dataset's columns and which site holds which part."""
    with connect(url, token, ca) as client:
        _describe(client.dataset(name), as_json)


@app.command()
def remove(name: Name, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None) -> None:
    """Forget a dataset. Its files stay where they are."""
    with connect(url, token, ca) as client:
        client.delete_dataset(name)


def _sites(dataset: "Dataset") -> list[str]:
    return list(dict.fromkeys(part["site"] for part in dataset.spec["parts"]))


def _describe(dataset: "Dataset", as_json: bool) -> None:
    from plait_cli.results import outline

    document = dataset.model_dump(mode="json", by_alias=True)
    if as_json:
        show_json(document)
    else:
        for piece in document["map"]["pieces"] if document["map"] else ():
            piece |= {axis: "{} to {}".format(*piece[axis]) for axis in ("rows", "columns")}
        fields = ("name", "state", "schema", "map")
        show(outline({key: document[key] for key in fields if document[key] is not None}))
    if dataset.state == "failed":
        raise DataError(f"dataset {dataset.name!r} cannot be used: {dataset.error}")
