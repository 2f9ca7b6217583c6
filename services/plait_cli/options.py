"""Flags that several commands share, and the rule that gives each flag its variable."""

from collections.abc import MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.api import DEFAULT_URL as DEFAULT_URL
from plait.errors import InputError

if TYPE_CHECKING:
    from plait.api.client import Client


_SECRETS = ("PLAIT_TOKEN", "PLAIT_ADMIN_TOKEN", "PLAIT_REDIS_URL", "PLAIT_DATABASE_URL")
# Somebody is waiting at the prompt, and a wrong address is likelier than a restart.
_PATIENCE_SECONDS = 2.0


def flag(name: str, text: str, *aliases: str, **settings: Any) -> Any:
    """The option `--some-name`, which the variable `PLAIT_SOME_NAME` also sets."""
    variable = "PLAIT_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, *aliases, envvar=variable, help=text, **settings)


def read_secret_files(environment: MutableMapping[str, str]) -> None:
    """Fill each unset secret variable from the file that its `_FILE` twin names."""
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


def hands_on(context: typer.Context) -> bool:
    """Whether a subcommand follows. Flags that stand before its name count for it too."""
    if context.invoked_subcommand is not None:
        context.default_map = {context.invoked_subcommand: context.params}
    return context.invoked_subcommand is not None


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
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
