"""Flags that several commands share. Each flag can also be set by an environment variable."""

import inspect
from collections.abc import Callable, MutableMapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.api import DEFAULT_URL as DEFAULT_URL
from plait.errors import InputError

if TYPE_CHECKING:
    from plait.api.client import Client

_SECRETS = (
    "PLAIT_TOKEN",
    "PLAIT_ADMIN_TOKEN",
    "PLAIT_REDIS_URL",
    "PLAIT_DATABASE_URL",
    "PLAIT_REDUCER_PASSWORD",
)
# Retry only briefly: at a prompt, a wrong address is likelier than a restarting coordinator.
_PATIENCE_SECONDS = 2.0


def flag(name: str, text: str, *aliases: str, **settings: Any) -> Any:
    """The option `--some-name`, which the variable `PLAIT_SOME_NAME` also sets."""
    variable = "PLAIT_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, *aliases, envvar=variable, help=text, **settings)


def read_secret_files(environment: MutableMapping[str, str]) -> None:
    """Fill each unset secret variable from the file that `NAME_FILE` names."""
    for variable in _SECRETS:
        path = environment.get(f"{variable}_FILE")
        if not path or environment.get(variable):
            continue
        try:
            secret = Path(path).read_text(encoding="utf-8").strip()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{variable}_FILE names a file that cannot be read: {error}") from None
        if not secret:
            raise InputError(f"{variable}_FILE names an empty file: {path}")
        environment[variable] = secret


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags --url, --token and --ca, and a client as its first argument.

    A group's own command, such as `plait sites`, is skipped when a subcommand follows. Its flags
    then become the subcommand's defaults.
    """

    def run(
        context: typer.Context,
        *,
        url: Url = DEFAULT_URL,
        token: Token = None,
        ca: Ca = None,
        **own: Any,
    ) -> None:
        if context.invoked_subcommand is not None:
            context.default_map = {context.invoked_subcommand: context.params}
            return
        with connect(url, token, ca) as client:
            command(client, **own)

    # Typer finds a command's flags in its signature.
    context, *flags, _ = inspect.signature(run).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([context, *own, *flags])  # type: ignore[attr-defined]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def connect(url: str, token: str | None, ca: Path | None) -> "Client":
    if not token:
        raise typer.BadParameter(
            "a token is needed; `plait token` prints the admin's", param_hint="--token/PLAIT_TOKEN"
        )
    from plait.api.client import Client

    return Client(url, token, ca=ca, patience=_PATIENCE_SECONDS)


Url = Annotated[str, flag("--url", "The coordinator's address.", metavar="URL")]
Token = Annotated[str | None, flag("--token", "A token for the coordinator.", metavar="TOKEN")]
Ca = Annotated[
    Path | None,
    flag("--ca", "The certificate of a private CA.", metavar="FILE", exists=True, dir_okay=False),
]
AsJson = Annotated[bool, flag("--json", "Print JSON and nothing else.")]
SiteState = Annotated[
    Path | None,
    flag(
        "--state",
        "Where the site keeps its ledger and decisions; by default ~/.local/state/plait.",
        metavar="DIR",
        file_okay=False,
    ),
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
RouteChoice = StrEnum("RouteChoice", "auto direct tunnel")
RouteFlag = Annotated[
    RouteChoice, flag("--route", "How to reach Redis; auto takes the tunnel if it cannot dial it.")
]
