"""Matches the files of an adapter's folder with one of a model's adapters."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch

from shardwright.checkpoint import kinds, pretrained
from shardwright.checkpoint.adapters.wrappers import (
    PREFIX,
    active_adapter,
    adapter_tensors,
    held_tensors,
    on_meta,
    twin_of,
)
from shardwright.checkpoint.changes import listed
from shardwright.checkpoint.filling import Fill
from shardwright.checkpoint.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, read_weights
from shardwright.errors import Error

_NO_EFFECT = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "task_type"}
_SEEN_IN_KEYS = {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"}
"""PEFT respells these, so they are compared by the tensors that they lead to."""
_RANDOM_STARTS = (True, False, "gaussian", "orthogonal")
"""Other ways to initialise an adapter may change the base weights."""


def read_config(folder: Path) -> Any:
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise Error(f"The adapter in {folder} is incomplete: {ADAPTER_WEIGHTS} is missing. No pickles are read.")
    read_json(folder / ADAPTER_CONFIG)
    try:
        return peft.PeftConfig.from_pretrained(str(folder))
    except Exception as error:
        raise Error(f"PEFT cannot read {folder / ADAPTER_CONFIG}: {type(error).__name__}: {error}") from error


def fills_for(folder: Path, saved: Any, name: str, model: Any) -> list[Fill]:
    """For the active adapter, all of whose tensors the files must have. They may hold some base weights too."""
    adapter, file = active_adapter(name, model), folder / ADAPTER_WEIGHTS
    _require_same_config(folder, saved, model.peft_config[adapter])
    wanted = _as_peft_saves_them(model, adapter)
    found = {key.removeprefix(PREFIX): weight for key, weight in read_weights(file).items()}
    own = adapter_tensors(model)
    base = {key: tensor for key, tensor in held_tensors(model).items() if key not in own}
    ids = set(map(id, own.values()))
    if absent := [key for key, tensor in wanted.items() if key not in found and id(tensor) in ids]:
        raise pretrained.mismatch(file, f"they lack {listed(absent)}")
    if unused := [key for key in found if key not in wanted and key not in base]:
        raise pretrained.mismatch(file, f"{name} has no place for {listed(unused)}")
    is_other_release = read_json(folder / ADAPTER_CONFIG).get("peft_version") != peft.__version__
    if is_other_release and any(".base_layer.out_proj.lora_B." in key for key in found):
        raise _peft_only("Releases of PEFT scale LoRA differently in nn.MultiheadAttention")
    return list(pretrained.fills_for(file, name, base | wanted, found).values())


def _require_same_config(folder: Path, saved: Any, config: Any) -> None:
    ours, found = config.to_dict(), []
    for key, theirs in saved.to_dict().items():
        own = ours.get(key)
        are_random = key.startswith("init_") and theirs in _RANDOM_STARTS and own in _RANDOM_STARTS
        if key not in _NO_EFFECT | _SEEN_IN_KEYS and not are_random and _unordered(theirs) != _unordered(own):
            found.append(f"{key} is {theirs!r:.100} there and {own!r:.100} here")
    if found:
        raise Error(
            f"{folder / ADAPTER_CONFIG} has other settings than the model's adapter: {listed(found)}. Make the adapter "
            "from PeftConfig.from_pretrained of that folder. Nothing was loaded."
        )


def _unordered(value: Any) -> Any:
    """JSON has turned sets and tuples into lists."""
    return sorted(value) if isinstance(value, set) else list(value) if isinstance(value, tuple) else value


def _as_peft_saves_them(model: Any, adapter: str) -> dict[str, torch.Tensor]:
    """The model's own tensors, under the keys that PEFT gives them in a file."""
    stand_ins = {id(x): on_meta(x) for x in kinds.own_tensors(model).values()}
    originals = {id(stand_ins[id(x)]): x for x in kinds.own_tensors(model).values()}
    twin, config = twin_of(model, lambda x: stand_ins[id(x)]), copy.copy(model.peft_config[adapter])
    twin.peft_config[adapter], config.inference_mode = config, True  # Or else PEFT computes prompts.
    other_form = _peft_only(f"PEFT saves the adapter {adapter!r} in another form than it has in the model")
    try:
        saved = peft.get_peft_model_state_dict(
            twin, twin.state_dict(keep_vars=True), adapter, save_embedding_layers=False
        )
        tensors = {key.removeprefix(PREFIX): originals[id(x)] for key, x in saved.items()}
    except Exception as error:
        raise other_form from error
    left_out = set(map(id, adapter_tensors(model).values())) - set(map(id, tensors.values()))
    if any(id(x) in left_out and adapter in key.split(".") for key, x in model.named_parameters()):
        raise other_form
    return tensors


def _peft_only(reason: str) -> Error:
    return Error(f"{reason}, so nothing was loaded. Call sw.gather(model), and load it with PeftModel.from_pretrained.")
