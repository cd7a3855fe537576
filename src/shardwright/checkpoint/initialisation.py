"""Gives values to what a load would leave on the meta device, by the model's own initialisation, or refuses it."""

import copy
import functools
from collections.abc import Collection
from typing import Any

import torch

from shardwright.checkpoint import stateful
from shardwright.checkpoint.load_plan import CPU, InMemory, TensorLoad, listed
from shardwright.errors import Error

_UNWRITTEN = 0xA5
"""The bytes of an integer tensor that nothing has initialised. A floating one starts as NaN."""


def initialise(name: str, model: torch.nn.Module, loaded: Collection[int]) -> list[TensorLoad]:
    """`loaded` has the ids of the tensors that the files provide. The model itself is not touched."""
    tensors = stateful.own_tensors(model)
    for prefix, module in model.named_modules():
        tensors |= {f"{prefix}.{key}".lstrip("."): x for key, x in vars(module).items() if isinstance(x, torch.Tensor)}
    lacking: dict[int, str] = {}
    for key, tensor in tensors.items():
        if tensor.is_meta and id(tensor) not in loaded:
            lacking.setdefault(id(tensor), key)
    if not lacking:
        return []
    # Initialisers work on whole modules, so they get a copy in which only the lacking tensors have memory.
    clone = copy.deepcopy(model, {id(x): _placeholder(x, id(x) in lacking) for x in tensors.values()})
    _run_initialisers(clone, lacking.values())
    made: dict[str, Any] = {key: functools.reduce(getattr, key.split("."), clone) for key in lacking.values()}
    empty = [f"{name}.{key}" for key, values in made.items() if not _is_written(values, tensors[key])]
    if empty:
        raise Error(
            f"{listed(empty)} would stay empty: the files lack it, and no code of the model initialises it again. "
            "Give it values before sw.load, or give its module a reset_parameters(). Nothing was loaded."
        )
    return [TensorLoad(f"{name}.{key}", tensors[key], InMemory(x.detach()), may_split=False) for key, x in made.items()]


def _placeholder(tensor: torch.Tensor, is_lacking: bool) -> torch.Tensor:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU if is_lacking else "meta")
    if is_lacking:
        values.fill_(torch.nan) if values.is_floating_point() else _bytes_of(values).fill_(_UNWRITTEN)
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    vars(values)["_is_hf_initialized"] = not is_lacking
    return values


def _run_initialisers(model: torch.nn.Module, keys: Collection[str]) -> None:
    """PyTorch's `reset_parameters`, and then, over that, the initialisation of any transformers model within."""
    for owner in dict.fromkeys(key.rpartition(".")[0] for key in keys):
        module = model.get_submodule(owner)
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for module in model.modules():
        if hasattr(module, "_init_weights") and hasattr(module, "initialize_weights"):
            module.initialize_weights()  # type: ignore[operator]


def _is_written(values: object, like: torch.Tensor) -> bool:
    if not isinstance(values, torch.Tensor) or values.is_meta or values.shape != like.shape:
        return False
    if values.is_floating_point():
        return not values.isnan().any()
    return not (_bytes_of(values.contiguous()) == _UNWRITTEN).all(1).any()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8).view(-1, tensor.element_size())
