"""Checks that Trainer, accelerate and Lightning agree with the group on the rank and the size.

They work these out from environment variables, whatever process group there is. Where they get them
wrong, ranks train on the same data or never share a gradient, and nothing fails. So each optimiser
is checked before its first step, when the framework is set up and no weight has changed yet.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plait.errors import MismatchError

_LIGHTNING_STRATEGIES = {
    f"{package}.strategies.strategy"
    for package in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
}


class View(NamedTuple):
    """What a framework takes this process to be, and how to correct it."""

    framework: str
    rank: int
    size: int
    remedy: str


def _views() -> Iterator[View]:
    if accelerate := sys.modules.get("accelerate.state"):
        state = accelerate.AcceleratorState._shared_state  # empty until there is an Accelerator
        if "num_processes" in state:
            remedy = "without a GPU, ask for the CPU with ACCELERATE_USE_CPU=true or cpu=True"
            yield View(
                "accelerate or Trainer", state["process_index"], state["num_processes"], remedy
            )
    if _LIGHTNING_STRATEGIES & sys.modules.keys():
        # Lightning has no global state, but its strategy is among the optimiser's callers.
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") in _LIGHTNING_STRATEGIES:
                strategy = frame.f_locals.get("self")
                if strategy is not None and frame.f_code.co_name == "optimizer_step":
                    remedy = "make devices times num_nodes the group's size, or give neither"
                    yield View("Lightning", strategy.global_rank, strategy.world_size, remedy)


def check_optimizers(rank: int, size: int, *, is_launched: bool) -> Callable[[], None]:
    """Check every optimiser from now on. Returns a function that ends the checks."""
    checked: WeakSet[Optimizer] = WeakSet()

    def check(optimizer: Optimizer, *_: object) -> None:
        if optimizer in checked or os.environ.get("PLAIT_CHECK_FRAMEWORKS") == "0":
            return
        for view in _views():
            if (view.rank, view.size) != (rank, size):
                remedy = view.remedy if is_launched else "start the script with `plait launch`"
                raise MismatchError(
                    f"this process is rank {rank} of {size}, but {view.framework} takes it for "
                    f"rank {view.rank} of {view.size}; {remedy}. If each rank is meant to train "
                    "on its own, set PLAIT_CHECK_FRAMEWORKS=0"
                )
        checked.add(optimizer)

    return register_optimizer_step_pre_hook(check).remove
