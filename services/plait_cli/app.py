"""The tree of commands."""

from typing import Annotated

import typer

import plait
from plait_cli.commands import cluster, datasets, doctor, jobs, launch, predict, run, services, site

# Plain help is several times quicker to show than Rich's, and plain tracebacks print no secrets.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"plait {plait.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Train models on data spread over machines or institutions, and get the pooled answer."""


for _command in (
    run.run,
    run.resume,
    run.checkpoint,
    run.result,
    predict.predict,
    predict.vector,
    predict.neighbors,
    jobs.jobs,
    jobs.status,
    jobs.logs,
    jobs.cancel,
    cluster.workers,
    cluster.algorithms,
    services.up,
    services.coordinator,
    services.gateway,
    services.reducer,
    services.worker,
    services.token,
    site.key,
    site.approvals,
    site.approve,
    site.reject,
    doctor.doctor,
):
    app.command()(_command)
app.command(context_settings=launch.SETTINGS)(launch.launch)
app.add_typer(datasets.app, name="datasets")
app.add_typer(cluster.sites_app, name="sites")
app.add_typer(cluster.tokens_app, name="tokens")
