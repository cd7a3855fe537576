"""Matches safetensors files with a model that has no adapters, as `from_pretrained` would."""

import functools
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import conversions, heads, kinds, settings
from shardwright.checkpoint.changes import Changes, listed
from shardwright.checkpoint.filling import Fill, read_whole
from shardwright.checkpoint.initial import initialise
from shardwright.checkpoint.weights import CONFIG, Weight, fits, read_json, read_weights
from shardwright.errors import Error

_CONVERSIONS = "_weight_conversions"
"""The attribute in which `from_pretrained` leaves what `save_pretrained` has to undo."""


def is_transformers(model: torch.nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "base_model_prefix") and hasattr(model, "config")


def is_loaded(model: torch.nn.Module) -> bool:
    """Whether a transformers model has had its weights from `from_pretrained` or from us."""
    return _CONVERSIONS in vars(model)


def changes_for(entry: Path, name: str, model: Any, with_settings: bool, owner: Any = None) -> Changes:
    """`entry` holds the weights or lists them. Attributes go to `owner`, if `model` only stands in for that."""
    folder, weights, owner = entry.parent, read_weights(entry), model if owner is None else owner
    changes, has_config = Changes(files=[entry]), (folder / CONFIG).exists()
    if has_config:
        changes.files.append(folder / CONFIG)
        if read_json(folder / CONFIG).get("quantization_config"):
            raise Error(f"The weights in {folder} are quantized. Load the model that they were made from.")
    own = set(map(id, kinds.own_tensors(model).values()))
    wanted = {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) in own}
    found: Mapping[str, Weight] = weights
    if is_transformers(model):
        if has_config:
            settings.require_architecture(folder, model)
        for extra in (folder / file for file in getattr(type(model.config), "extra_files", ())):
            weights |= read_weights(extra) if extra.exists() else {}
        found, rules = conversions.converted(weights, model, wanted)
        changes.endings.append(lambda: setattr(owner, _CONVERSIONS, rules))
    changes.files += [weight.file for weight in weights.values()]

    fills = fills_for(entry, name, wanted, found)
    if is_transformers(model):
        fills = {
            key: replace(fill, dtype=conversions.wider_dtype(model, key, fill.tensor)) for key, fill in fills.items()
        }
    loaded = {id(fill.tensor) for fill in fills.values()}
    absent = [key for key, tensor in wanted.items() if id(tensor) not in loaded]
    unused = [key for key in found if key not in wanted]
    if not loaded:
        raise mismatch(entry, f"they have {listed(unused, 3)}, and {name} has {listed(absent, 3)}")
    absent = [key for key in absent if wanted[key].requires_grad or not _is_optional(key, model, "missing")]
    unused = [key for key in unused if not _is_optional(key, model, "unexpected")]
    _require_no_gaps(entry, name, model, list(fills), absent, unused)

    if with_settings and is_transformers(model):
        if has_config:
            settings.require_same_config(entry, model, has_other_head=bool(absent or unused))
        _take_settings(folder, owner, changes)
    changes.fills += [*fills.values(), *initialise(name, model, loaded)]
    if absent:
        changes.notes.append(f"{folder} lacks {listed(absent)}. They have their initial values, and need training.")
    if unused:
        changes.notes.append(f"{folder} has {listed(unused)}, which {type(model).__name__} does not use.")
    return changes


def fills_for(
    entry: Path, name: str, wanted: Mapping[str, torch.Tensor], found: Mapping[str, Weight]
) -> dict[str, Fill]:
    """One for each tensor that the files have, under the first of its keys."""
    fills: dict[str, Fill] = {}
    first_keys: dict[int, str] = {}
    for key in (key for key in wanted if key in found):
        tensor, weight = wanted[key], found[key]
        if not fits(weight, tensor):
            saved = f"{weight.code}{list(weight.shape)}"
            raise mismatch(entry, f"{name}.{key} is {tensor.dtype}{list(tensor.shape)}, but the files have {saved}")
        if (first := first_keys.setdefault(id(tensor), key)) == key:
            fills[key] = Fill(f"{name}.{key}", tensor, weight)
        elif not torch.equal(*(read_whole(found[each], weight.shape, tensor.dtype) for each in (key, first))):
            raise mismatch(entry, f"{name}.{first} and {name}.{key} are tied, but differ in the files")
    return fills


def mismatch(entry: Path, problem: str) -> Error:
    return Error(f"The weights in {entry} do not match: {problem}. Nothing was loaded.")


def _require_no_gaps(
    entry: Path, name: str, model: Any, loaded: Sequence[str], absent: Sequence[str], unused: Sequence[str]
) -> None:
    is_described = is_transformers(model) and entry.with_name(CONFIG).exists()
    saved = settings.saved_keys(entry.parent) if is_described and absent else None
    if gaps := heads.in_other_layers(absent, loaded):
        raise mismatch(entry, f"they lack {listed(gaps)}")
    layers = set() if is_described else set(filter(None, map(heads.layer_of, loaded)))
    if extra := heads.in_other_layers(unused, loaded) or [key for key in unused if heads.layer_of(key) in layers]:
        raise mismatch(entry, f"{name} has no place for {listed(extra)}")
    if absent and unused and saved is None:  # They may be the same weights under other names.
        raise mismatch(entry, f"they lack {listed(absent)}, and {name} has no place for {listed(unused)}")
    if is_transformers(model):
        gaps = heads.gaps_in_transformers(model, absent, saved)
        advice = "If the rest may too, open the folder with from_pretrained, and save it again"
    else:
        gaps, advice = heads.gaps_in_module(model, absent, loaded), "That is a child which comes after the loaded ones"
    if gaps:
        raise mismatch(entry, f"they lack {listed(gaps)}. Only a new head may start fresh. {advice}")


def _take_settings(folder: Path, model: Any, changes: Changes) -> None:
    sources = [file for file in (folder / settings.GENERATION, folder / CONFIG) if file.exists()]
    if sources and model.can_generate():
        generation = settings.generation_config(folder, model)
        changes.files += sources
        changes.endings.append(lambda: setattr(model, "generation_config", generation))
    for holder in (model, model.config):
        changes.endings.append(functools.partial(setattr, holder, "name_or_path", str(folder)))


def _is_optional(key: str, model: torch.nn.Module, when: str) -> bool:
    """Whether the model says that the key may be "missing" or "unexpected", or it is one that old files differ in."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{when}", None) or ()
    return any(re.search(pattern, key) for pattern in (*patterns, r"(inv_freq|position_ids|num_batches_tracked)$"))
