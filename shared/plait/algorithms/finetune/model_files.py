"""Finds a pretrained model's files, and makes sure that they are only data and equal at all sites.

The files are linked into a folder of their own, so transformers sees nothing else: no pickled
weights, no code and no adapter.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from plait.algorithms.finetune.params import FinetuneParams
from plait.errors import InputError
from plait.federation import FederatedTable

_NAMES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "spm.model"),
    "sentencepiece.bpe.model",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Each of these makes transformers read another file, or fetch compiled kernels.
_INDIRECT_SETTINGS = ("configuration_files", "transformers_weights", "quantization_config")
_BUILT_IN_KERNELS = (None, "eager", "sdpa")


def gather(data: FederatedTable, params: FinetuneParams, into: Path) -> dict[str, str]:
    """Collective. Link the model's files into a folder, and return their digests by name."""
    paths = {file.name: os.fspath(file) for file in data.site_files(params.model, _NAMES)}
    where = f"the model {params.model!r} at site {data.site!r}"
    digests = {}
    for name, path in (paths or _download(params, data.site)).items():
        (into / name).symlink_to(path)
        with (into / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    _check(into, where)
    (first_site, first), *others = data.reveal("digests of the base model", [data.site, digests])
    for site, other in others:
        if unlike := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InputError(
                f"sites {first_site!r} and {site!r} do not have the same base model: "
                f"{unlike[0]} differs; copy one folder to both, or set `revision`"
            )
    return digests


def _download(params: FinetuneParams, site: str) -> dict[str, str]:
    neither = f"site {site!r} has no folder {params.model!r}"
    if not _HUB_NAME.fullmatch(params.model):
        raise InputError(f"{neither}, and that is no name of a model on the hub")
    try:
        folder = Path(
            snapshot_download(params.model, revision=params.revision, allow_patterns=list(_NAMES))
        )
    except Exception as error:  # The client has many kinds, and their text may hold a proxy's URL.
        raise InputError(
            f"{neither}, and cannot get such a model from the hub ({type(error).__name__}); "
            "check the name, or put the model in the site's data folder"
        ) from None
    return {path.name: str(path) for name in _NAMES for path in sorted(folder.glob(name))}


def _check(folder: Path, where: str) -> None:
    def read(name: str) -> Any:
        try:
            return json.loads((folder / name).read_bytes())
        except (OSError, ValueError):
            raise InputError(f"{where} has no {name} that can be read") from None

    for key, value in _settings(read("config.json")):
        is_kernel = key.endswith("_implementation") and value not in _BUILT_IN_KERNELS
        if is_kernel or (key in _INDIRECT_SETTINGS and value):
            raise InputError(f"{where} sets `{key}`, which could load code or other files")
    if not (folder / "model.safetensors").exists():
        shards = {path.name for path in folder.glob("*.safetensors")}
        if not shards:
            raise InputError(f"{where} has no model.safetensors, and no other weights are loaded")
        named = dict(_settings(read("model.safetensors.index.json"))).get("weight_map")
        if not isinstance(named, dict) or not set(map(str, named.values())) <= shards:
            raise InputError(f"{where} has an index that names other files than its safetensors")


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    """The keys and values of a configuration, nested ones included."""
    for key, value in config.items() if isinstance(config, dict) else ():
        yield key, value
        yield from _settings(value)
