"""Puts together a load of base weights, of an adapter, or of both, where the model or the folder has an adapter."""

import copy
import functools
from pathlib import Path
from typing import Any

import peft
import torch

from shardwright.checkpoint import stateful
from shardwright.checkpoint.adapters.initialisation import initialise_adapters
from shardwright.checkpoint.adapters.wrappers import (
    PREFIX,
    active_adapter,
    adapter_tensors,
    add_empty_adapter,
    base_of,
    held_tensors,
    unwrapped,
)
from shardwright.checkpoint.copies import on_meta, shallow_copy
from shardwright.checkpoint.load_plan import LoadPlan, TensorLoad, listed
from shardwright.checkpoint.pretrained import matching, weights
from shardwright.checkpoint.pretrained.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_json, read_weights
from shardwright.errors import Error


def plan_adapter_load(path: Path, name: str, model: Any) -> LoadPlan:
    folder = path if path.is_dir() else path.parent
    has_adapter = path.name == ADAPTER_WEIGHTS or (path / ADAPTER_CONFIG).exists()
    config = read_config(folder) if has_adapter else None
    if merged := [key for key, module in model.named_modules() if vars(module).get("merged_adapters")]:
        raise Error(f"An adapter is merged into {name}.{merged[0]}. Call unmerge_adapter() before sw.load.")
    base, owner = base_of(model), unwrapped(model)
    entry = _base_weights(path, config, name, owner)
    if entry:
        plan = matching.plan_pretrained(entry, name, base, with_settings=path.is_dir(), owner=owner)
    elif empty := [key for key, tensor in stateful.own_tensors(base).items() if tensor.is_meta]:
        raise Error(f"{path} holds only an adapter, and {listed(empty, 3)} have no values. Load the base model first.")
    else:
        plan = LoadPlan()

    adapted = model if stateful.has_adapters(model) else _with_adapter(folder, config, name, model, plan)
    loads = {id(load.tensor): load for load in plan.loads}
    saved = match_adapter(folder, config, name, adapted) if config else []
    plan.files += [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS] if config else []
    loads |= {id(load.tensor): load for load in saved}
    plan.loads = [*loads.values(), *initialise_adapters(name, adapted, loads, loads_base=entry is not None)]
    if entry and adapted is model:
        for each in model.peft_config.values():
            plan.assignments.append(functools.partial(setattr, each, "base_model_name_or_path", str(entry.parent)))
    return plan


def _base_weights(path: Path, config: Any, name: str, model: Any) -> Path | None:
    """As in `from_pretrained`, an adapter's folder holds its base model or names it. A loaded model keeps its own."""
    if not path.is_dir():
        return None if config else path
    beside = weights.entry_in(path)
    if config is None or not matching.is_transformers(model) or (beside and (path / CONFIG).exists()):
        return beside
    if beside:
        raise Error(f"{path} has no {CONFIG} to say that {beside.name} is its adapter's base. Load each by its name.")
    if matching.is_loaded(model):
        return None
    named = config.base_model_name_or_path
    if named and (entry := weights.entry_in(Path(named))):
        return entry
    raise Error(
        f"{path} holds only an adapter, and its base model, {named!r}, is not a folder of safetensors files here. Load "
        f"the base model first. If {name} has its weights from elsewhere, load {path / ADAPTER_WEIGHTS}."
    )


def _with_adapter(folder: Path, config: Any, name: str, model: Any, plan: LoadPlan) -> Any:
    """A shallow copy of the model, with the folder's adapter. The model gets that only once all has gone well."""
    if not matching.is_transformers(model) or config.is_prompt_learning:
        raise Error(f"{folder} holds an adapter, and {name} has none. Add it with peft.get_peft_model first.")
    clone = base_of(model)
    try:
        add_empty_adapter(clone, config)
    except Exception as error:
        raise Error(f"The adapter in {folder} does not fit {name}, so nothing was loaded: {error}") from error

    def adapt() -> None:
        add_empty_adapter(model, config)
        for key, module in clone.named_modules():
            vars(model.get_submodule(key)).update(_holders(module))
        model.requires_grad_(False)

    plan.assignments.append(adapt)
    return clone


def _holders(module: object) -> dict[str, Any]:
    """The attributes that hold a module's own tensors."""
    values = {key: x.values() if isinstance(x, dict) else [x] for key, x in vars(module).items()}
    return {key: vars(module)[key] for key, held in values.items() if any(isinstance(x, torch.Tensor) for x in held)}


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


def match_adapter(folder: Path, saved: Any, name: str, model: Any) -> list[TensorLoad]:
    """For the active adapter, all of whose tensors the files must have. They may hold some base weights too."""
    adapter, file = active_adapter(name, model), folder / ADAPTER_WEIGHTS
    _require_same_config(folder, saved, model.peft_config[adapter])
    wanted = _as_peft_saves_them(model, adapter)
    found = {key.removeprefix(PREFIX): weight for key, weight in read_weights(file).items()}
    own = adapter_tensors(model)
    base = {key: tensor for key, tensor in held_tensors(model).items() if key not in own}
    ids = set(map(id, own.values()))
    if absent := [key for key, tensor in wanted.items() if key not in found and id(tensor) in ids]:
        raise matching.mismatch(file, f"they lack {listed(absent)}")
    if unused := [key for key in found if key not in wanted and key not in base]:
        raise matching.mismatch(file, f"{name} has no place for {listed(unused)}")
    is_other_release = read_json(folder / ADAPTER_CONFIG).get("peft_version") != peft.__version__
    if is_other_release and any(".base_layer.out_proj.lora_B." in key for key in found):
        raise _peft_only("Releases of PEFT scale LoRA differently in nn.MultiheadAttention")
    return list(matching.match_weights(file, name, base | wanted, found).values())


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


def _unordered(value: object) -> Any:
    """JSON has turned sets and tuples into lists."""
    return sorted(value) if isinstance(value, set) else list(value) if isinstance(value, tuple) else value


def _as_peft_saves_them(model: Any, adapter: str) -> dict[str, torch.Tensor]:
    """The model's own tensors, under the keys that PEFT gives them in a file."""
    placeholders = {id(x): on_meta(x) for x in stateful.own_tensors(model).values()}
    originals = {id(placeholders[id(x)]): x for x in stateful.own_tensors(model).values()}
    clone, config = shallow_copy(model, lambda x: placeholders[id(x)]), copy.copy(model.peft_config[adapter])
    clone.peft_config[adapter], config.inference_mode = config, True  # Or else PEFT computes prompts.
    other_form = _peft_only(f"PEFT saves the adapter {adapter!r} in another form than it has in the model")
    try:
        saved = peft.get_peft_model_state_dict(
            clone, clone.state_dict(keep_vars=True), adapter, save_embedding_layers=False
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
