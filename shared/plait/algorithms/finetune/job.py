"""The entry point of `finetune`. PyTorch and transformers load only once a task needs them."""

from importlib.util import find_spec
from typing import Any

from plait import Task, algorithm
from plait.algorithms.finetune.params import FinetuneParams
from plait.errors import InputError


@algorithm("finetune", params=FinetuneParams, secure=True)
def finetune(task: Task, params: FinetuneParams) -> dict[str, Any]:
    """Fine-tune a pretrained model of text or images, in rounds of local steps."""
    task.data.policy.check_algorithm(task.data.site, "finetune", builtin=True)
    if task.data.axis != "rows":
        raise InputError("each site trains on whole rows, so `axis` must be rows")
    if missing := [
        name for name in ("torch", "transformers", "peft", "PIL") if not find_spec(name)
    ]:
        raise InputError(
            f"site {task.data.site!r} lacks {', '.join(missing)}, which `finetune` needs; in a "
            "clone of Plait there, run: pip install '.[finetune]'"
        )
    from plait.algorithms.finetune.training import run

    return run(task, params)
