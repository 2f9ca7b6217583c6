"""Loads the pretrained network, adds a head and an adapter, and saves the files around them."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from PIL import Image

from plait import Task
from plait.algorithms.finetune.params import FinetuneParams, Lora
from plait.errors import InputError, PlaitError
from plait.torch import ModelFile, seeded

_CLASSES = {
    "text_classification": "AutoModelForSequenceClassification",
    "causal_lm": "AutoModelForCausalLM",
    "image_classification": "AutoModelForImageClassification",
}
_ONLY_DATA = {"local_files_only": True, "trust_remote_code": False}


class Network:
    """`model` is ready to train, and `processor` is its tokenizer or image processor.

    With `write`, the files that training does not change are saved as artifacts.
    """

    def __init__(
        self, task: Task, params: FinetuneParams, folder: Path, classes: Sequence[str], write: bool
    ) -> None:
        self._params = params
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory() as output:
            try:
                with seeded(task.seed):  # New layers start alike at all sites.
                    self._load(folder, classes)
                    self._check_use()
                    if write:
                        self._save_base(output)
                    if params.adapter:
                        self._add_adapter(params.adapter)
            except (PlaitError, MemoryError):
                raise
            except Exception as error:  # No row has come near the model, so the text may leave.
                reason = str(error).replace(str(folder), params.model).strip().split("\n")[0]
                raise InputError(
                    f"cannot use {params.model!r} for {params.task}: {reason}"
                ) from None
            if write and params.adapter:
                self.model.peft_config["default"].save_pretrained(output)
            for path in sorted(Path(output).iterdir()):
                with path.open("rb") as file, task.artifact(path.name) as sink:
                    shutil.copyfileobj(file, sink)
        self.model.to(self.device).train()
        if params.adapter:  # An adapter's file has no place for new statistics.
            for module in self.model.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()

    def _load(self, folder: Path, classes: Sequence[str]) -> None:
        params = self._params
        config = transformers.AutoConfig.from_pretrained(folder, **_ONLY_DATA)
        if classes:
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: at for at, name in enumerate(classes)}
            config.problem_type = "single_label_classification"
        if params.task == "image_classification":
            self.processor = _image_processor(folder, params.image_size)
        else:
            self.processor = _tokenizer(folder, config)
        self.model, found = getattr(transformers, _CLASSES[params.task]).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_ONLY_DATA,
        )
        self._new = sorted({*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])})
        body = f"{self.model.base_model_prefix}."
        if lost := [key for key in self._new if key.startswith(body) and "pooler" not in key]:
            raise InputError(f"the weights of {params.model!r} do not fit its config: {lost[0]}")
        self.model.config.architectures = [type(self.model).__name__]
        self.model.name_or_path = params.model
        positions = getattr(config, "max_position_embeddings", None) or params.max_length
        longest = getattr(self.processor, "model_max_length", positions)
        self.max_length = min(params.max_length, positions, longest)

    @torch.no_grad()
    def _check_use(self) -> None:
        """Fail on a model that does not suit the task, before the errors could quote a row."""
        if self._params.task == "image_classification":
            self.model(**self.processor([Image.new("RGB", (64, 64))], return_tensors="pt"))
        elif self._params.task == "causal_lm":
            first, second = self.model(torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
            if not torch.allclose(first, second, rtol=1e-4, atol=1e-6 * float(first.abs().max())):
                raise InputError(f"{self._params.model!r} sees later words, so it is not causal")

    def _save_base(self, output: str) -> None:
        params = self._params
        self.processor.save_pretrained(output)
        with_base = params.task != "causal_lm" if params.save_base is None else params.save_base
        if not params.adapter:
            self.model.config.save_pretrained(output)
            if self.model.can_generate():
                self.model.generation_config.save_pretrained(output)
        elif with_base:
            self.model.save_pretrained(output, max_shard_size="2GB")

    def _add_adapter(self, lora: Lora) -> None:
        """A classifier's head and any other new layer are trained whole."""
        model = self.model
        whole = {key.rpartition(".")[0] for key in self._new}
        if self._params.task != "causal_lm":
            heads = {
                name
                for name, child in model.named_children()
                if child is not model.base_model and list(child.parameters())
            }
            whole = heads | {name for name in whole if name.partition(".")[0] not in heads}
        kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, kinds)
            and module is not model.get_output_embeddings()
            and not any(f"{name}.".startswith(f"{other}.") for other in whole)
        }
        if not (layers or lora.target_modules):
            raise InputError(
                f"{self._params.model!r} has no linear layer for LoRA; "
                "set `lora: false`, or name layers in its `target_modules`"
            )
        config = peft.LoraConfig(
            task_type="CAUSAL_LM" if self._params.task == "causal_lm" else None,
            r=lora.r,
            lora_alpha=lora.alpha or 2 * lora.r,
            lora_dropout=lora.dropout,
            target_modules=lora.target_modules or list(layers),
            modules_to_save=sorted(whole) or None,
            fan_in_fan_out=any(isinstance(module, kinds[1]) for module in layers.values()),
        )
        self.model = peft.get_peft_model(model, config)
        saved = self.model.peft_config["default"]
        saved.target_modules = sorted(saved.target_modules)
        for name, parameter in self.model.named_parameters():
            if ".original_module." in name:  # Unused, and its random values depend on the CPU.
                parameter.detach().zero_()

    def file(self, about: Any) -> ModelFile:
        """How the trained weights are saved."""
        if not self._params.adapter:
            return ModelFile(about=about)
        saved = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        by_memory = {tensor.data_ptr(): name for name, tensor in saved.items()}
        trained = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        names = {name: by_memory[parameter.data_ptr()] for name, parameter in trained}
        return ModelFile("adapter_model.safetensors", names, about)


def _tokenizer(folder: Path, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_ONLY_DATA)
    # Without its files, a tokenizer is made all the same, and turns every word into one token.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise ValueError("its tokenizer has no token to pad with")
    config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _image_processor(folder: Path, side: int | None) -> Any:
    def load(**sizes: Any) -> Any:
        # PIL's results do not depend on whether a site has torchvision.
        return transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", **_ONLY_DATA, **sizes
        )

    if side is None:
        return load()
    square = {"height": side, "width": side}
    by_edge = load().size.get("shortest_edge")
    return load(size={"shortest_edge": side} if by_edge else square, crop_size=square)
