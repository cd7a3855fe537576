"""Puts together a load of base weights, of an adapter, or of both, where the model or the folder has an adapter."""

import functools
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import kinds, pretrained, weights
from shardwright.checkpoint.adapters import folder as adapter_folder
from shardwright.checkpoint.adapters.initial import initialise
from shardwright.checkpoint.adapters.wrappers import add_empty_adapter, base_of, unwrapped
from shardwright.checkpoint.changes import Changes, listed
from shardwright.checkpoint.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from shardwright.errors import Error


def changes_for(path: Path, name: str, model: Any) -> Changes:
    folder = path if path.is_dir() else path.parent
    has_adapter = path.name == ADAPTER_WEIGHTS or (path / ADAPTER_CONFIG).exists()
    config = adapter_folder.read_config(folder) if has_adapter else None
    if merged := [key for key, module in model.named_modules() if vars(module).get("merged_adapters")]:
        raise Error(f"An adapter is merged into {name}.{merged[0]}. Call unmerge_adapter() before sw.load.")
    base, owner = base_of(model), unwrapped(model)
    entry = _base_weights(path, config, name, owner)
    if entry:
        changes = pretrained.changes_for(entry, name, base, with_settings=path.is_dir(), owner=owner)
    elif empty := [key for key, tensor in kinds.own_tensors(base).items() if tensor.is_meta]:
        raise Error(f"{path} holds only an adapter, and {listed(empty, 3)} have no values. Load the base model first.")
    else:
        changes = Changes()

    adapted = model if kinds.has_adapters(model) else _rehearse(folder, config, name, model, changes)
    fills = {id(fill.tensor): fill for fill in changes.fills}
    saved = adapter_folder.fills_for(folder, config, name, adapted) if config else []
    changes.files += [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS] if config else []
    fills |= {id(fill.tensor): fill for fill in saved}
    changes.fills = [*fills.values(), *initialise(name, adapted, fills, loads_base=entry is not None)]
    if entry and adapted is model:
        for each in model.peft_config.values():
            changes.endings.append(functools.partial(setattr, each, "base_model_name_or_path", str(entry.parent)))
    return changes


def _base_weights(path: Path, config: Any, name: str, model: Any) -> Path | None:
    """As in `from_pretrained`, an adapter's folder holds its base model or names it. A loaded model keeps its own."""
    if not path.is_dir():
        return None if config else path
    beside = weights.entry_in(path)
    if config is None or not pretrained.is_transformers(model) or (beside and (path / CONFIG).exists()):
        return beside
    if beside:
        raise Error(f"{path} has no {CONFIG} to say that {beside.name} is its adapter's base. Load each by its name.")
    if pretrained.is_loaded(model):
        return None
    named = config.base_model_name_or_path
    if named and (entry := weights.entry_in(Path(named))):
        return entry
    raise Error(
        f"{path} holds only an adapter, and its base model, {named!r}, is not a folder of safetensors files here. Load "
        f"the base model first. If {name} has its weights from elsewhere, load {path / ADAPTER_WEIGHTS}."
    )


def _rehearse(folder: Path, config: Any, name: str, model: Any, changes: Changes) -> Any:
    """A twin of the model, with the folder's adapter. The model itself gets that only once all has gone well."""
    if not pretrained.is_transformers(model) or config.is_prompt_learning:
        raise Error(f"{folder} holds an adapter, and {name} has none. Add it with peft.get_peft_model first.")
    twin = base_of(model)
    try:
        add_empty_adapter(twin, config)
    except Exception as error:
        raise Error(f"The adapter in {folder} does not fit {name}, so nothing was loaded: {error}") from error

    def adapt() -> None:
        add_empty_adapter(model, config)
        for key, module in twin.named_modules():
            vars(model.get_submodule(key)).update(_holders(module))
        model.requires_grad_(False)

    changes.endings.append(adapt)
    return twin


def _holders(module: Any) -> dict[str, Any]:
    """The attributes that hold a module's own tensors."""
    values = {key: x.values() if isinstance(x, dict) else [x] for key, x in vars(module).items()}
    return {key: vars(module)[key] for key, held in values.items() if any(isinstance(x, torch.Tensor) for x in held)}
