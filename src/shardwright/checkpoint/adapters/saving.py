"""Writes an adapter as PEFT does, from a model that may be split."""

import copy
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch

from shardwright.checkpoint import kinds
from shardwright.checkpoint.adapters.wrappers import PREFIX, active_adapter, base_of, like, on_meta, twin_of, unwrapped
from shardwright.checkpoint.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shardwright.errors import Error


def needed_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Those that PEFT may save with an adapter: its own, the biases and the embeddings."""
    base = base_of(model)
    getters = (getattr(base, f"get_{end}_embeddings", lambda: None) for end in ("input", "output"))
    embeddings = {id(x) for layer in (get() for get in getters) if layer is not None for x in layer.parameters()}
    others = set(map(id, kinds.own_tensors(base).values())) - embeddings
    return {key: x for key, x in kinds.own_tensors(model).items() if id(x) not in others or key.endswith(".bias")}


def write_adapter(folder: Path, model: Any, values: Mapping[str, torch.Tensor]) -> None:
    """`values` has whole copies of `needed_tensors`. Each file appears whole, and the folder's others stay."""
    tensors, adapter = kinds.own_tensors(model), active_adapter("The model", model)
    whole = {id(tensors[key]): like(tensors[key], x) for key, x in values.items()}
    twin = twin_of(model, lambda x: whole[id(x)] if id(x) in whole else on_meta(x))
    prefix = "" if isinstance(model, peft.PeftModel) else PREFIX
    saved = peft.get_peft_model_state_dict(twin, adapter_name=adapter)
    config, kind = copy.deepcopy(model.peft_config[adapter]), type(unwrapped(model))
    config.inference_mode = True
    origin = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".shardwright-", dir=folder) as draft:
            config.save_pretrained(draft, auto_mapping_dict=origin)
            separate = {prefix + key: x.clone(memory_format=torch.contiguous_format) for key, x in saved.items()}
            Path(draft, ADAPTER_WEIGHTS).write_bytes(safetensors.torch.save(separate, {"format": "pt"}))
            for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
                with open(Path(draft, name), "rb") as file:
                    os.fsync(file.fileno())
            for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
                os.replace(Path(draft, name), folder / name)
    except OSError as error:
        raise Error(f"Could not save the adapter to {folder}: {error.strerror or error}.") from error
