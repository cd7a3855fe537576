"""Plans the load of safetensors files into a model with no adapters. A new head may start fresh, but a gap may not."""

import functools
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import stateful
from shardwright.checkpoint.initialisation import initialise
from shardwright.checkpoint.load_plan import LoadPlan, TensorLoad, listed, read_whole
from shardwright.checkpoint.pretrained import config
from shardwright.checkpoint.pretrained.weights import (
    CONFIG,
    Weight,
    converted,
    fits,
    read_json,
    read_weights,
    wider_dtype,
)
from shardwright.errors import Error

_CONVERSIONS = "_weight_conversions"
"""The attribute in which `from_pretrained` leaves what `save_pretrained` has to undo."""


def is_transformers(model: torch.nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "base_model_prefix") and hasattr(model, "config")


def is_loaded(model: torch.nn.Module) -> bool:
    """Whether a transformers model has had its weights from `from_pretrained` or from us."""
    return _CONVERSIONS in vars(model)


def plan_pretrained(entry: Path, name: str, model: Any, with_settings: bool, owner: Any = None) -> LoadPlan:
    """`entry` holds the weights or lists them. Attributes go to `owner`, if `model` is only a shallow copy of that."""
    folder, weights, owner = entry.parent, read_weights(entry), model if owner is None else owner
    plan, has_config = LoadPlan(files=[entry]), (folder / CONFIG).exists()
    if has_config:
        plan.files.append(folder / CONFIG)
        if read_json(folder / CONFIG).get("quantization_config"):
            raise Error(f"The weights in {folder} are quantized. Load the model that they were made from.")
    own = set(map(id, stateful.own_tensors(model).values()))
    wanted = {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) in own}
    found: Mapping[str, Weight] = weights
    if is_transformers(model):
        if has_config:
            config.require_architecture(folder, model)
        for extra in (folder / file for file in getattr(type(model.config), "extra_files", ())):
            weights |= read_weights(extra) if extra.exists() else {}
        found, rules = converted(weights, model, wanted)
        plan.assignments.append(lambda: setattr(owner, _CONVERSIONS, rules))
    plan.files += [weight.file for weight in weights.values()]

    loads = match_weights(entry, name, wanted, found)
    if is_transformers(model):
        loads = {key: replace(load, dtype=wider_dtype(model, key, load.tensor)) for key, load in loads.items()}
    loaded = {id(load.tensor) for load in loads.values()}
    absent = [key for key, tensor in wanted.items() if id(tensor) not in loaded]
    unused = [key for key in found if key not in wanted]
    if not loaded:
        raise mismatch(entry, f"they have {listed(unused, 3)}, and {name} has {listed(absent, 3)}")
    absent = [key for key in absent if wanted[key].requires_grad or not _is_optional(key, model, "missing")]
    unused = [key for key in unused if not _is_optional(key, model, "unexpected")]
    _require_no_gaps(entry, name, model, list(loads), absent, unused)

    if with_settings and is_transformers(model):
        if has_config:
            config.require_same_config(entry, model, has_other_head=bool(absent or unused))
        _take_settings(folder, owner, plan)
    plan.loads += [*loads.values(), *initialise(name, model, loaded)]
    if absent:
        plan.notes.append(f"{folder} lacks {listed(absent)}. They have their initial values, and need training.")
    if unused:
        plan.notes.append(f"{folder} has {listed(unused)}, which {type(model).__name__} does not use.")
    return plan


def match_weights(
    entry: Path, name: str, wanted: Mapping[str, torch.Tensor], found: Mapping[str, Weight]
) -> dict[str, TensorLoad]:
    """One for each tensor that the files have, under the first of its keys."""
    loads: dict[str, TensorLoad] = {}
    first_keys: dict[int, str] = {}
    for key in (key for key in wanted if key in found):
        tensor, weight = wanted[key], found[key]
        if not fits(weight, tensor):
            saved = f"{weight.code}{list(weight.shape)}"
            raise mismatch(entry, f"{name}.{key} is {tensor.dtype}{list(tensor.shape)}, but the files have {saved}")
        if (first := first_keys.setdefault(id(tensor), key)) == key:
            loads[key] = TensorLoad(f"{name}.{key}", tensor, weight)
        elif not torch.equal(*(read_whole(found[each], weight.shape, tensor.dtype) for each in (key, first))):
            raise mismatch(entry, f"{name}.{first} and {name}.{key} are tied, but differ in the files")
    return loads


def mismatch(entry: Path, problem: str) -> Error:
    return Error(f"The weights in {entry} do not match: {problem}. Nothing was loaded.")


def _require_no_gaps(
    entry: Path, name: str, model: Any, loaded: Sequence[str], absent: Sequence[str], unused: Sequence[str]
) -> None:
    is_described = is_transformers(model) and entry.with_name(CONFIG).exists()
    saved = config.saved_keys(entry.parent) if is_described and absent else None
    if gaps := in_other_layers(absent, loaded):
        raise mismatch(entry, f"they lack {listed(gaps)}")
    layers = set() if is_described else set(filter(None, map(layer_of, loaded)))
    if extra := in_other_layers(unused, loaded) or [key for key in unused if layer_of(key) in layers]:
        raise mismatch(entry, f"{name} has no place for {listed(extra)}")
    if absent and unused and saved is None:  # They may be the same weights under other names.
        raise mismatch(entry, f"they lack {listed(absent)}, and {name} has no place for {listed(unused)}")
    if is_transformers(model):
        gaps = gaps_in_transformers(model, absent, saved)
        advice = "If the rest may too, open the folder with from_pretrained, and save it again"
    else:
        gaps, advice = gaps_in_module(model, absent, loaded), "That is a child which comes after the loaded ones"
    if gaps:
        raise mismatch(entry, f"they lack {listed(gaps)}. Only a new head may start fresh. {advice}")


def _take_settings(folder: Path, model: Any, plan: LoadPlan) -> None:
    sources = [file for file in (folder / config.GENERATION, folder / CONFIG) if file.exists()]
    if sources and model.can_generate():
        generation = config.generation_config(folder, model)
        plan.files += sources
        plan.assignments.append(lambda: setattr(model, "generation_config", generation))
    for holder in (model, model.config):
        plan.assignments.append(functools.partial(setattr, holder, "name_or_path", str(folder)))


def _is_optional(key: str, model: torch.nn.Module, when: str) -> bool:
    """Whether the model says that the key may be "missing" or "unexpected", or it is one that old files differ in."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{when}", None) or ()
    return any(re.search(pattern, key) for pattern in (*patterns, r"(inv_freq|position_ids|num_batches_tracked)$"))


def gaps_in_transformers(model: Any, absent: Sequence[str], saved: Collection[str] | None) -> list[str]:
    """`saved` has the keys of the class that wrote the files, without its base model's prefix, if they are known.

    A head is what that class did not have. It may reach into the base model, as a pooler does, but has no layers there.
    """
    prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""

    def is_head(key: str) -> bool:
        if saved is None:
            return not key.startswith(prefix)
        is_new = key.removeprefix(f"{model.base_model_prefix}.") not in saved
        return is_new and not (key.startswith(prefix) and layer_of(key))

    return [key for key in absent if not is_head(key)]


def gaps_in_module(model: torch.nn.Module, absent: Sequence[str], loaded: Collection[str]) -> list[str]:
    """A head is made of whole children, which come after all those that are loaded."""
    children, used = [name for name, _ in model.named_children()], {key.partition(".")[0] for key in loaded}
    last = max((place for place, name in enumerate(children) if name in used), default=len(children))
    return [key for key in absent if key.partition(".")[0] not in children[last + 1 :]]


def in_other_layers(keys: Sequence[str], loaded: Collection[str]) -> list[str]:
    """The keys whose like was loaded in another of the repeated layers."""
    patterns = set(map(_any_layer, loaded))
    return [key for key in keys if _any_layer(key) in patterns]


def layer_of(key: str) -> str | None:
    """The repeated layer that holds a key, as in `model.layers.3.`."""
    match = re.match(r".*?\.\d+\.", key)
    return match[0] if match else None


def _any_layer(key: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", key)
