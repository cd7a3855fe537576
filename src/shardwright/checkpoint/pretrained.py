"""Matches the safetensors files of a Hugging Face folder with a model, as `from_pretrained` would."""

import copy
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from shardwright.checkpoint import kinds
from shardwright.checkpoint.boxes import whole
from shardwright.checkpoint.changes import Changes, listed
from shardwright.checkpoint.filling import Fill, read_whole
from shardwright.checkpoint.initial import initialise
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.plan.placement import Box

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix == ".safetensors" else []
    if (path / _SINGLE).exists():
        return [path / _SINGLE]
    if (path / _INDEX).exists():
        weight_map = _read_json(path / _INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise Error(f"{path / _INDEX} is damaged: it has no weight_map.")
        files = [path / name for name in sorted(set(weight_map.values()))]
        for file in (file for file in files if file.parent != path or not file.is_file()):
            raise Error(f"The model in {path} is incomplete: {_INDEX} lists {file.name}, which is not in the folder.")
        return files
    files = sorted(path.glob("*.safetensors"))
    if len(files) > 1 or any(re.search(r"-\d+-of-\d+$", file.stem) for file in files):
        raise Error(f"The model in {path} is incomplete: it has {listed(file.name for file in files)} but no {_INDEX}.")
    return files


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Error(f"{path} is damaged: {error}") from None


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise Error(f"{file} is truncated or damaged: {error}") from None


@dataclass(frozen=True)
class _InFile:
    """A tensor as a file has it. The file is mapped only while it is read, so that its pages do not pile up."""

    file: Path
    key: str
    shape: Shape
    code: str

    def check(self, wanted: Sequence[Box]) -> None:
        """Opening the file has checked its length, and the format has no checksums."""

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        with _open(self.file) as file:
            for box in wanted:
                index = tuple(slice(*side) for side in box)
                yield box, file.get_slice(self.key)[index] if box else file.get_tensor(self.key)

    def read(self) -> torch.Tensor:
        with _open(self.file) as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
        return tensor


@dataclass(frozen=True)
class _Converted:
    """A tensor that transformers makes from several, or by cutting one. It is whole while it is being read."""

    key: str
    shape: Shape
    code: str
    convert: Callable[[], Mapping[str, torch.Tensor]]

    def check(self, wanted: Sequence[Box]) -> None:
        """The conversion has been tried on the meta device."""

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        if wanted:
            yield whole(self.shape), self.convert()[self.key]


Weight = _InFile | _Converted


def changes_for(path: Path, files: Sequence[Path], state: Mapping[str, Any]) -> Changes:
    if len(state) != 1 or not isinstance(next(iter(state.values())), torch.nn.Module):
        raise Error(f"{path} holds one model's weights and nothing else. Load it as sw.load(path, model=model).")
    ((name, model),) = state.items()
    config = files[0].with_name("config.json")
    if config.exists() and _read_json(config).get("quantization_config"):
        raise Error(f"The weights in {path} are quantized. Load the model that they were made from.")
    weights: dict[str, _InFile] = {}
    for file in files:
        with _open(file) as opened:
            slices = ((key, opened.get_slice(key)) for key in opened.keys())  # noqa: SIM118
            weights |= {key: _InFile(file, key, tuple(x.get_shape()), x.get_dtype()) for key, x in slices}
    changes = Changes([(weight.key, weight.shape) for weight in weights.values()])
    own = set(map(id, kinds.own_tensors(model).values()))
    wanted = {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) in own}
    found = _as_transformers_names_them(weights, model, wanted, changes) if _is_transformers(model) else weights

    def mismatch(problem: str) -> Error:
        return Error(f"The weights in {path} do not match: {problem}. Nothing was loaded.")

    loaded: dict[int, str] = {}
    for key in (key for key in wanted if key in found):
        tensor, weight = wanted[key], found[key]
        is_other_kind = weight.code.startswith("F8") or (weight.code in _FLOATS) != tensor.is_floating_point()
        if weight.shape != tensor.shape or is_other_kind:
            saved = f"{weight.code}{list(weight.shape)}"
            raise mismatch(f"{name}.{key} is {tensor.dtype}{list(tensor.shape)}, but the files have {saved}")
        if loaded.setdefault(id(tensor), key) == key:
            changes.fills.append(Fill(f"{name}.{key}", tensor, weight))
        elif not torch.equal(*(read_whole(found[k], weight.shape, tensor.dtype) for k in (key, loaded[id(tensor)]))):
            raise mismatch(f"{name}.{loaded[id(tensor)]} and {name}.{key} are tied, but differ in the files")

    absent = [key for key, tensor in wanted.items() if id(tensor) not in loaded]
    unused = [key for key in found if key not in wanted]
    if not loaded:
        raise mismatch(f"they have {listed(unused, 3)}, and {name} has {listed(absent, 3)}")
    # A new head is expected. A hole among the repeated layers means the wrong configuration, or a part of the files.
    for keys, problem in ((absent, "they lack"), (unused, f"{name} has no place for")):
        layers = {_any_layer(key) for key in loaded.values()}
        if holes := [key for key in keys if _any_layer(key) in layers and not _is_ignored(key, model)]:
            raise mismatch(f"{problem} {listed(holes)}")
    changes.fills += initialise(name, model, loaded)
    if absent:
        changes.notes.append(f"{path} lacks {listed(absent)}. They have their initial values, and need training.")
    if unused := [key for key in unused if not _is_ignored(key, model)]:
        changes.notes.append(f"{path} has {listed(unused)}, which {type(model).__name__} does not use.")
    return changes


def _any_layer(key: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", key)


def _is_ignored(key: str, model: torch.nn.Module) -> bool:
    """Whether the key is of a kind that the model knows it has no use for."""
    patterns = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), r"(inv_freq|position_ids)$"]
    return any(re.search(pattern, key) for pattern in patterns)


def _is_transformers(model: torch.nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "base_model_prefix") and hasattr(model, "config")


def _as_transformers_names_them(
    weights: Mapping[str, _InFile], model: Any, wanted: dict[str, torch.Tensor], changes: Changes
) -> Mapping[str, Weight]:
    """Applies the model's renamings, and its conversions, such as the stacking of experts."""
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Weight] = {}
    groups: dict[str, list[tuple[str, _InFile]]] = {}
    for key in sorted(weights, key=library.dot_natural_key):
        new, pattern = library.rename_source_key(key, renamings, converters, prefix, wanted)
        if new not in wanted and key in wanted:
            new, pattern = key, None
        if pattern is None or new not in wanted:
            found[new] = weights[key]
        else:
            groups.setdefault(new, []).append((pattern, weights[key]))

    def convert(target: str, read: Callable[[_InFile], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[groups[target][0][0]])
        for pattern, weight in groups[target]:
            converter.add_tensor(target, weight.key, pattern, functools.partial(read, weight))  # type: ignore[arg-type]
        made = converter.convert(target, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    for target, group in groups.items():
        try:
            shapes = convert(target, lambda weight: torch.empty(weight.shape, device="meta"))
        except Exception as error:
            sources = listed(weight.key for _, weight in group)
            raise Error(f"{target} cannot be made from {sources}, so nothing was loaded: {error}") from error
        real = functools.partial(convert, target, _InFile.read)
        found |= {key: _Converted(key, tuple(x.shape), group[0][1].code, real) for key, x in shapes.items()}
    # `save_pretrained` undoes the conversions that it finds here.
    used = [rule for rule in rules if rule.was_used()] if all(hasattr(rule, "was_used") for rule in rules) else rules
    changes.endings.append(functools.partial(setattr, model, "_weight_conversions", used))
    return found
