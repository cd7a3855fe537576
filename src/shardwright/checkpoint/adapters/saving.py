"""Writes an adapter as PEFT does, from a model that may be split."""

import copy
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch

from shardwright.checkpoint import stateful
from shardwright.checkpoint.adapters.wrappers import PREFIX, active_adapter, base_of, unwrapped
from shardwright.checkpoint.copies import with_values
from shardwright.checkpoint.pretrained.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shardwright.errors import Error
from shardwright.files import atomic_write


def needed_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Those that PEFT may save with an adapter: its own, the biases and the embeddings."""
    base = base_of(model)
    getters = (getattr(base, f"get_{end}_embeddings", lambda: None) for end in ("input", "output"))
    embeddings = {id(x) for layer in (get() for get in getters) if layer is not None for x in layer.parameters()}
    others = set(map(id, stateful.own_tensors(base).values())) - embeddings
    return {key: x for key, x in stateful.own_tensors(model).items() if id(x) not in others or key.endswith(".bias")}


def write_adapter(folder: Path, model: Any, values: Mapping[str, torch.Tensor]) -> None:
    """`values` has whole copies of `needed_tensors`. Each file appears whole, and the folder's others stay."""
    adapter, clone = active_adapter("The model", model), with_values(model, values)
    prefix = "" if isinstance(model, peft.PeftModel) else PREFIX
    saved = peft.get_peft_model_state_dict(clone, adapter_name=adapter)
    config, kind = copy.deepcopy(model.peft_config[adapter]), type(unwrapped(model))
    config.inference_mode = True
    origin = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        separate = {prefix + key: x.clone(memory_format=torch.contiguous_format) for key, x in saved.items()}
        # Both files are complete before either replaces its predecessor.
        with atomic_write(folder / ADAPTER_CONFIG) as settings, atomic_write(folder / ADAPTER_WEIGHTS) as weights:
            with tempfile.TemporaryDirectory() as scratch:
                config.save_pretrained(scratch, auto_mapping_dict=origin)
                shutil.copyfile(Path(scratch, ADAPTER_CONFIG), settings)
            weights.write_bytes(safetensors.torch.save(separate, {"format": "pt"}))
    except OSError as error:
        raise Error(f"Could not save the adapter to {folder}: {error.strerror or error}.") from error
