"""The command that runs a PyTorch script as one rank of a group."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from plait.errors import UsageError
from plait_cli.options import flag

# Flags after the script's name are the script's.
SETTINGS = {"allow_interspersed_args": False}


def launch(
    script: Annotated[
        list[str], typer.Argument(metavar="SCRIPT...", help="A Python file, and its arguments.")
    ],
    redis_url: Annotated[
        str,
        flag(
            "--redis-url",
            "Redis's address, or plait+ and a coordinator's, and then the run's name.",
            metavar="URL/NAME",
        ),
    ],
    rank: Annotated[int, flag("--rank", "This process's rank, from 0.", metavar="R", min=0)],
    size: Annotated[int, flag("--size", "The number of ranks.", metavar="N", min=1)],
    module: Annotated[bool, flag("--module", "SCRIPT names a module.", "-m")] = False,
    timeout: Annotated[
        float, flag("--timeout", "How long to wait for all ranks.", metavar="SECONDS", min=1)
    ] = 1800,
) -> None:
    """Run an unchanged PyTorch, Trainer, accelerate or Lightning script as one rank."""
    if rank >= size:
        raise typer.BadParameter(f"{size} ranks go from 0 to {size - 1}", param_hint="--rank")
    if redis_url.startswith(("http://", "https://")):
        raise typer.BadParameter(
            "put plait+ before a coordinator's address, as in plait+https://HOST/NAME",
            param_hint="--redis-url",
        )
    if not module and not Path(script[0]).is_file():
        raise typer.BadParameter(
            f"{script[0]} is not a file; give the script itself, as in `train.py --epochs 3`",
            param_hint="SCRIPT",
        )
    if find_spec("torch") is None:
        raise UsageError("PyTorch is not installed; install Plait's extra `torch`")
    variables = {"PLAIT_REDIS_URL": redis_url, "RANK": str(rank), "WORLD_SIZE": str(size)}
    launcher = [sys.executable, "-P", "-m", "plait.torch.launcher", str(timeout)]
    # The script replaces this process, so its signals, tracebacks and exit status are its own.
    command = [*launcher, "module" if module else "file", *script]
    os.execve(sys.executable, command, os.environ | variables)
