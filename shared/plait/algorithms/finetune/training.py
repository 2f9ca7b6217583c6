"""Puts the model and the examples together, and hands a site's steps to `federate`."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from plait import Task
from plait.algorithms.finetune import model_files
from plait.algorithms.finetune.examples import Examples, Rows
from plait.algorithms.finetune.network import Network
from plait.algorithms.finetune.params import FinetuneParams
from plait.arrays import Mask
from plait.errors import InputError
from plait.torch import Strategy, federate, saved_about

_MAX_GRADIENT_NORM = 1.0
_IGNORED = -100


def run(task: Task, params: FinetuneParams) -> dict[str, Any]:
    earlier = saved_about(task) or {}
    for name, value in earlier.get("fixed", {}).items():
        if params.fixed[name] != value:
            raise InputError(f"a resume cannot change `{name}`; submit a new job")
    examples = Examples(task, params, earlier.get("classes"))
    with tempfile.TemporaryDirectory() as folder:
        digests = model_files.gather(task.data, params, Path(folder))
        if earlier.get("base", digests) != digests:
            raise InputError(f"the base model {params.model!r} has changed since the job began")
        is_writer = task.rank == 0 and not earlier
        network = Network(task, params, Path(folder), examples.classes, is_writer)
    training = _LocalTraining(params, network, examples)
    conditions = list(dict.fromkeys([*earlier.get("conditions", ()), params.where]))
    about = {"fixed": params.fixed, "classes": examples.classes, "base": digests}
    outcome = federate(
        task,
        network.model,
        training.train,
        params.rounds,
        len(examples.training),
        Strategy(
            params.strategy, params.mu, params.outer_lr, params.outer_momentum, params.compress
        ),
        evaluate=training.evaluate if params.validation else None,
        file=network.file(about | {"conditions": conditions}),
    )
    last = outcome["history"][-1].items()
    scores = {n.removeprefix("validation_"): v for n, v in last if n.startswith("validation_")}
    if params.task == "causal_lm" and scores:
        scores["perplexity"] = math.exp(min(scores["loss"], 700))
    if params.validation and not scores:
        outcome["warnings"].append("no site has enough rows to keep some for validation")
    if scores and len(conditions) > 1:
        outcome["warnings"].append(
            "a resume changed `where`, so the rows for validation were drawn anew; the model has "
            "trained on some of them, and its scores since then may be too good"
        )
    rows, held = task.data.sum([len(examples.training), len(examples.validation)])
    return {
        "model": params.model,
        "task": params.task,
        **({"classes": examples.classes} if examples.classes else {}),
        "training_rows": rows,
        "validation_rows": held,
        "trainable_weights": sum(parameter.numel() for parameter in training.parameters),
        "validation": scores,
        "base_sha256": {name: digests[name] for name in digests if name.endswith(".safetensors")},
        **outcome,
    }


class _LocalTraining:
    """AdamW starts anew in each round, except under DiLoCo, whose inner optimiser lasts."""

    def __init__(self, params: FinetuneParams, network: Network, examples: Examples) -> None:
        self._params, self._network, self._examples = params, network, examples
        self.parameters = [each for each in network.model.parameters() if each.requires_grad]
        self._lasting = self._new_optimizer() if params.strategy == "diloco" else None

    def _new_optimizer(self) -> torch.optim.Optimizer:
        rate = self._params.learning_rate or (5e-4 if self._params.adapter else 5e-5)
        return torch.optim.AdamW(self.parameters, rate, weight_decay=0)

    def train(self, model: torch.nn.Module, round: int) -> float:
        optimizer, total = self._lasting or self._new_optimizer(), 0.0
        for rows in self._examples.batches(round):
            logits, targets = self._predict(rows)
            loss = cross_entropy(logits, targets, reduction="sum") / max(_counted(targets), 1)
            if not math.isfinite(total := total + loss.item()):
                break
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
            optimizer.step()
        return total / self._params.local_steps

    def evaluate(self, model: torch.nn.Module) -> tuple[Mask, dict[str, float], int]:
        """Means over the rows, or for a language model over the tokens."""
        held, size = self._examples.validation, self._params.batch_size
        loss, right, count = 0.0, 0, 0
        for start in range(0, len(held), size):
            logits, targets = self._predict(held[start : start + size])
            loss += cross_entropy(logits, targets, reduction="sum").item()
            right += int((logits.argmax(1) == targets).sum())
            count += _counted(targets)
        scores = {"loss": loss / max(count, 1), "accuracy": right / max(count, 1)}
        return self._examples.is_held, scores, count

    def _predict(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits with a row for each target."""
        network, inputs = self._network, self._examples.inputs(rows)
        if self._params.task == "image_classification":
            batch = network.processor(inputs, return_tensors="pt")
        else:
            end = network.processor.eos_token if self._params.task == "causal_lm" else None
            batch = network.processor(
                [text + (end or "") for text in inputs],
                padding=True,
                padding_side="right",
                truncation=True,
                max_length=network.max_length,
                return_tensors="pt",
            )
        logits = network.model(**batch.to(network.device)).logits
        if self._params.task != "causal_lm":
            return logits, torch.from_numpy(self._examples.labels[rows]).to(network.device)
        following = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _IGNORED)[:, 1:]
        return logits[:, :-1].flatten(0, 1), following.flatten()


def _counted(targets: torch.Tensor) -> int:
    return int((targets != _IGNORED).sum())
