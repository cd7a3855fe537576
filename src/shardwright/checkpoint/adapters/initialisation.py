"""Gives adapters the values that they would have if PEFT had added them to the loaded model."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper

from shardwright.checkpoint import stateful
from shardwright.checkpoint.adapters.wrappers import adapter_tensors, base_of
from shardwright.checkpoint.copies import like
from shardwright.checkpoint.load_plan import CPU, InMemory, TensorLoad, listed, read_whole
from shardwright.errors import Error
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.torch_internals import TorchDispatchMode

_WAY_OUT = "Load the base weights first, with sw.gather if they are split, and add or load the adapter afterwards"


@dataclass(frozen=True)
class _Dependent:
    """A tensor of an adapter that starts as a function of one base weight, and perhaps of the adapter's others."""

    tensor: torch.Tensor
    inputs: tuple[torch.Tensor, ...]
    compute: Callable[..., torch.Tensor] | None
    """None for a copy."""

    def is_untouched(self) -> bool:
        if any(isinstance(x, ShardedTensor) or x.is_meta for x in (self.tensor, *self.inputs)):
            return False
        if len(self.inputs) > 1 and not all(x.any() for x in self.inputs[1:]):  # LoRA starts with one factor at zero.
            return True
        expected = self.compute(*self.inputs) if self.compute else self.inputs[0]
        return torch.equal(expected.to(self.tensor), self.tensor)


def initialise_adapters(
    name: str, model: object, loads: Mapping[int, TensorLoad], loads_base: bool
) -> list[TensorLoad]:
    """Loads for the adapters' tensors that are on the meta device, or were made from weights that are being replaced.

    `loads` has what the files provide, by the tensor's id. The model itself is not touched.
    """
    tensors = adapter_tensors(model)
    names = {id(tensor): key for key, tensor in reversed(tensors.items())}
    derived = {id(each.tensor): each for each in _dependents(model) if id(each.tensor) not in loads}
    lacking = [key for key in names.values() if tensors[key].is_meta and id(tensors[key]) not in {*loads, *derived}]
    made: dict[int, TensorLoad] = {}
    if loads_base or any(tensor.is_meta for tensor in tensors.values()):
        with torch.random.fork_rng(devices=[], enabled=not lacking):
            fresh = _fresh_adapters(model)
        on_meta = [key for key in names.values() if key in fresh and tensors[key].is_meta]
        _require_separate({key: fresh[key] for key in on_meta if isinstance(fresh[key], torch.nn.Parameter)})
        if empty := [key for key in lacking if key not in fresh or fresh[key].shape != tensors[key].shape]:
            raise Error(f"{listed(empty)} would stay empty, so nothing was loaded. {_WAY_OUT}.")
        made = {id(tensors[key]): _ready(f"{name}.{key}", tensors[key], fresh[key]) for key in lacking}
    known = {**loads, **made}

    def new_values(tensor: torch.Tensor) -> torch.Tensor:
        load = known.get(id(tensor))
        return read_whole(load.source, tuple(tensor.shape), load.dtype or tensor.dtype) if load else tensor.to(CPU)

    for identity, each in derived.items():
        where, weight = f"{name}.{names[identity]}", each.inputs[0]
        if not each.tensor.is_meta:
            if not loads_base or id(weight) not in loads or weight.is_meta:
                continue
            if not each.is_untouched():
                raise Error(
                    f"{where} starts from the base weights, but has been trained, loaded or split since. It would be "
                    f"either lost or stale, so nothing was loaded. {_WAY_OUT}."
                )
        if each.compute is None and id(weight) in loads:
            made[identity] = replace(loads[id(weight)], name=where, tensor=each.tensor)
        else:
            values = [new_values(tensor) for tensor in each.inputs]
            made[identity] = _ready(where, each.tensor, each.compute(*values) if each.compute else values[0])
    return list(made.values())


def _ready(name: str, tensor: torch.Tensor, values: torch.Tensor) -> TensorLoad:
    return TensorLoad(name, tensor, InMemory(values.detach()), may_split=False)


def _dependents(model: Any) -> Iterator[_Dependent]:
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            originals = stateful.own_tensors(module.original_module)
            for copied in module.modules_to_save.values():
                yield from (_Dependent(x, (originals[key],), None) for key, x in stateful.own_tensors(copied).items())
        elif isinstance(module, TrainableTokensLayer) and not module.tied_adapter:
            for adapter, rows in module.token_indices.items():
                pick = functools.partial(_rows, rows)
                for table in (module.trainable_tokens_delta, module.trainable_tokens_original):
                    yield _Dependent(table[adapter], (module.weight,), pick)
        elif isinstance(module, LoraLayer):
            yield from _magnitudes(module)


def _rows(rows: list[int], weight: torch.Tensor) -> torch.Tensor:
    return weight[rows]


def _magnitudes(layer: Any) -> Iterator[_Dependent]:
    """DoRA's start as the norms of the adapted weight."""

    def norms(adapter: str, weight: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> Any:
        base, dora = base_of(layer), base_of(layer.lora_magnitude_vector[adapter])
        base.weight = torch.nn.Parameter(weight)
        dora.update_layer(
            base_layer=base, lora_A=first.to(weight), lora_B=second.to(weight), scaling=layer.scaling[adapter]
        )
        return dora.weight

    for adapter, dora in layer.lora_magnitude_vector.items():
        if adapter in layer.lora_A:
            factors = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        else:
            factors = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        yield _Dependent(dora.weight, (layer.get_base_layer().weight, *factors), functools.partial(norms, adapter))


class _Unreadable(TorchDispatchMode):
    """Makes placeholders for weights, which take no memory, and raises if their values are used."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = torch.zeros(16, dtype=torch.uint8, device=CPU)

    def placeholder(self, tensor: torch.Tensor) -> torch.Tensor:
        return like(tensor, self._memory.view(tensor.dtype)[0].expand(tensor.shape))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [x for item in args for x in (item if isinstance(item, list | tuple) else [item])]
        if not function.is_view and not function.__name__.split(".")[0].endswith("_like"):
            for tensor in (x for x in operands if isinstance(x, torch.Tensor) and x.layout == torch.strided):
                if tensor.untyped_storage().data_ptr() == self._memory.data_ptr():
                    raise Error("it is computed from the base weights")
        return function(*args, **(kwargs or {}))


def _fresh_adapters(model: Any) -> dict[str, torch.Tensor]:
    """Has PEFT make the adapters again, on a model without values, and without the parts that `_dependents` finds."""
    unreadable = _Unreadable()
    tensors: dict[str, torch.Tensor] = {}
    for adapter, original in model.peft_config.items():
        config = copy.deepcopy(original)
        for option in {"modules_to_save", "trainable_token_indices", "use_dora"} & vars(config).keys():
            setattr(config, option, None)
        base = base_of(model, unreadable.placeholder)
        try:
            with torch.device(CPU), unreadable:
                tensors |= adapter_tensors(peft.PeftModel(base, config, adapter))
        except Exception as error:
            raise Error(
                f"The adapter {adapter!r} cannot be made before the weights are there: {error}. Nothing was loaded. "
                f"{_WAY_OUT}."
            ) from error
    return tensors


def _require_separate(tensors: Mapping[str, torch.Tensor]) -> None:
    """Leaving the meta device would untie parameters that are views of one another."""
    owners: dict[int, str] = {}
    for key, tensor in tensors.items():
        if tensor.numel() and (first := owners.setdefault(tensor.untyped_storage().data_ptr(), key)) != key:
            raise Error(f"{first} and {key} share memory, which cannot leave the meta device. {_WAY_OUT}.")
