"""The process that `plait launch` becomes: it joins the group, and then runs the user's script.

The script finds the variables that torchrun would set on a machine with one rank. Whichever backend
and meeting place it asks torch for, it gets Plait's, since the ranks may not reach each other.
Joining comes first, so that the other ranks learn of a script that fails before it makes a group.
"""

import functools
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout

from plait.errors import MismatchError, PlaitError, UsageError
from plait.torch import frameworks, rendezvous
from plait.torch.backend import NAME
from plait.torch.store import RedisStore

_LIGHTNING_CLASSES = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def set_variables(run: rendezvous.InitMethod) -> None:
    """Each rank counts as a machine of its own, unless the user has said otherwise."""
    rank, size = str(run.rank), str(run.size)
    os.environ.update(RANK=rank, WORLD_SIZE=size, TORCHELASTIC_RUN_ID=run.name)
    defaults = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    node = os.environ.get("NODE_RANK") or str(run.rank // _ranks_per_machine())
    defaults |= {"NODE_RANK": node, "GROUP_RANK": node}
    defaults |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # required, but never dialled
    if not torch.cuda.device_count():  # without a GPU, accelerate is parallel only if told so
        defaults["ACCELERATE_USE_CPU"] = "true"
    os.environ.update(defaults | dict(os.environ))


def _ranks_per_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Rendezvous:
    """Takes the place of every one of torch's ways to meet."""

    def __init__(self, run: rendezvous.InitMethod, timeout: timedelta) -> None:
        self._run, self._owner = run, os.getpid()
        self._first = rendezvous.open_store(run, timeout)
        self.was_used = False

    def __call__(
        self, init_method: str, timeout: timedelta = default_pg_timeout, **_: Any
    ) -> Iterator[tuple[RedisStore, int, int]]:
        run, asked = self._run, dict(parse_qsl(urlsplit(init_method).query))
        if os.getpid() != self._owner:
            raise UsageError("under `plait launch`, a script may not start ranks of its own")
        rank, size = int(asked.get("rank", run.rank)), int(asked.get("world_size", run.size))
        if (rank, size) != (run.rank, run.size):
            raise MismatchError(
                f"this process was launched as rank {run.rank} of {run.size}, "
                f"but the script asks for rank {rank} of {size}"
            )
        store = rendezvous.open_store(run, timeout) if self.was_used else self._first
        store.group.channels.membership.timeout = timeout.total_seconds() or None
        self.was_used = True
        yield store, rank, size


def redirect_torch(meet: Rendezvous) -> None:
    """Every process group, from `init_process_group`, `new_group` or a mesh, becomes Plait's."""
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, meet))
    create: Callable[..., Any] = distributed_c10d._new_process_group_helper

    @functools.wraps(create)
    def create_on_plait(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(create).bind(*arguments, **keywords).arguments
        return create(**given | {"backend": NAME, "backend_options": None, "device_id": None})

    distributed_c10d._new_process_group_helper = create_on_plait


class LightningDefaults:
    """An import hook. A Trainer or Fabric that does not say how many ranks it has gets all.

    Lightning reads the number of machines from no variable, and would take each rank to be alone.
    """

    def __init__(self, size: int) -> None:
        devices = _ranks_per_machine()
        self._layout = {"devices": devices, "num_nodes": size // devices}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LIGHTNING_CLASSES else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt(getattr(module, _LIGHTNING_CLASSES[name]))

            loader.exec_module = execute_and_adapt
        return spec

    def _adapt(self, trainer: Any) -> None:
        construct = trainer.__init__

        @functools.wraps(construct)
        def construct_for_all_ranks(*arguments: Any, **options: Any) -> None:
            strategy, devices = options.get("strategy", "auto"), options.get("devices", "auto")
            if any(way in str(strategy) for way in ("ddp_spawn", "ddp_fork", "ddp_notebook")):
                raise UsageError(f'the strategy {strategy} starts ranks of its own; use "ddp"')
            # With no strategy, `devices=1` asks for one rank alone, as for a test after training.
            is_open = devices == "auto" or (devices == 1 and strategy != "auto")
            if is_open and options.get("num_nodes", 1) == 1:
                options |= self._layout
            construct(*arguments, **options)

        trainer.__init__ = construct_for_all_ranks


def run_script(is_module: bool, arguments: list[str]) -> None:
    """As `python SCRIPT` or `python -m MODULE` would. It returns if that would exit with 0."""
    script, sys.argv = arguments[0], arguments
    sys.path.insert(0, str(Path.cwd() if is_module else Path(script).resolve().parent))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise


def main(timeout: str, kind: str, *arguments: str) -> None:
    """The URL, which may hold a password, and the rank and size come in the environment."""
    try:
        run = rendezvous.parse(os.environ["PLAIT_REDIS_URL"])
        set_variables(run)
        meet = Rendezvous(run, timedelta(seconds=float(timeout)))
    except PlaitError as error:
        sys.exit(f"Error: {error}")
    redirect_torch(meet)
    sys.meta_path.insert(0, LightningDefaults(run.size))
    frameworks.check_optimizers(run.rank, run.size, is_launched=True)
    run_script(kind == "module", list(arguments))
    if run.size > 1 and not meet.was_used:
        sys.exit(
            f"Error: {arguments[0]} never made a process group, so rank {run.rank} ran alone; it "
            "must use Trainer, accelerate or Lightning, or call init_process_group itself"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
