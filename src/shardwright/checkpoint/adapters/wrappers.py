"""PEFT wraps a model and some of its layers. This looks through the wrappers, and puts them on."""

import copy
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from shardwright.checkpoint import stateful
from shardwright.checkpoint.copies import Substitute, on_meta, shallow_copy
from shardwright.checkpoint.load_plan import listed
from shardwright.errors import Error

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the keys of the model within."""

_INNER = {
    PeftModel: "base_model",
    BaseTuner: "model",
    BaseTunerLayer: "base_layer",
    ModulesToSaveWrapper: "original_module",
    TrainableTokensWrapper: "token_adapter",
}


def unwrapped(module: object) -> Any:
    inner = next((name for kind, name in _INNER.items() if isinstance(module, kind)), None)
    return unwrapped(getattr(module, inner)) if inner else module


def base_of(model: object, substitute: Substitute = lambda tensor: tensor) -> Any:
    """A shallow copy of the model as it was before it got adapters."""
    clone = shallow_copy(model, substitute, unwrapped)
    vars(clone).pop("peft_config", None)
    vars(clone).pop("_hf_peft_config_loaded", None)
    return clone


def active_adapter(name: str, model: Any) -> str:
    active = list(model.peft_config)
    if len(active) > 1:
        active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise Error(f"{name} has the adapters {listed(active)}. Pick one with set_adapter.")
    return str(active[0])


def held_tensors(model: Any) -> dict[str, torch.Tensor]:
    """By their names within the wrapped model. Some adapters keep tensors in plain attributes and dictionaries."""
    tensors = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in vars(module).items():
            path = [prefix] if name in ("_parameters", "_buffers") else [prefix, name]
            for key, tensor in value.items() if isinstance(value, dict) else [("", value)]:
                if isinstance(tensor, torch.Tensor):
                    tensors[".".join(filter(None, [*path, str(key)])).removeprefix(PREFIX)] = tensor
    return tensors


def adapter_tensors(model: object) -> dict[str, torch.Tensor]:
    base = set(map(id, held_tensors(base_of(model)).values()))
    return {key: tensor for key, tensor in held_tensors(model).items() if id(tensor) not in base}


def add_empty_adapter(model: Any, config: Any) -> None:
    """Adds an adapter on the meta device. PEFT sees only placeholders for the weights, which may be split."""
    modules = set(model.modules())
    tables = [(table, dict(table)) for module in modules for table in (module._parameters, module._buffers)]
    placeholders = {id(x): on_meta(x) for x in stateful.own_tensors(model).values()}
    for table, tensors in tables:
        table.update({key: placeholders[id(tensor)] for key, tensor in tensors.items() if tensor is not None})
    try:
        with torch.device("meta"):
            model.add_adapter(copy.deepcopy(config))
    finally:
        for table, tensors in tables:
            table.update(tensors)
    for module in set(model.modules()) - modules:
        module.training = model.training
