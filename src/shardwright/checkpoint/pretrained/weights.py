"""Finds a model's safetensors files as `from_pretrained` would, reads boxes, and applies transformers' conversions."""

import copy
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch

from shardwright.checkpoint.load_plan import TensorSource, listed
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.sharding.boxes import SLAB_BYTES, overlap, slabs, whole
from shardwright.sharding.placement import Box

CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", "adapter_config.json", "adapter_model.safetensors"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
STANDARD_NAMES = (_SINGLE, _INDEX, ADAPTER_WEIGHTS, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""Where `from_pretrained` looks for weights."""
_FLOATS = ("F64", "F32", "F16", "BF16")


class Weight(TensorSource, Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def code(self) -> str:
        """The dtype, as safetensors names it."""


@dataclass(frozen=True)
class FileTensor:
    """A tensor as a file has it. The file is mapped only while it is read, so that its pages do not pile up."""

    file: Path
    key: str
    shape: Shape
    code: str

    def check(self, wanted: Sequence[Box]) -> None:
        """Opening the file has checked its length, and the format has no checksums."""

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        for slab in slabs(whole(self.shape), SLAB_BYTES // 4) if all(self.shape) else ():  # At float32's size.
            if boxes := [common for box in wanted if (common := overlap(box, slab)) is not None]:
                with _open(self.file) as file:
                    for box in boxes:
                        index = tuple(slice(*side) for side in box)
                        yield box, file.get_slice(self.key)[index] if box else file.get_tensor(self.key)

    def read(self) -> torch.Tensor:
        with _open(self.file) as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
        return tensor


def fits(weight: Weight, tensor: torch.Tensor) -> bool:
    """One floating type is cast to another, but a quantized weight means nothing without its scales."""
    is_alike = not weight.code.startswith("F8") and (weight.code in _FLOATS) == tensor.is_floating_point()
    return is_alike and weight.shape == tensor.shape


def entry_in(folder: Path) -> Path | None:
    """The file that holds the folder's weights, or lists them. An adapter's does not count."""
    if any(folder.glob("shard-*-model-*-of-*.safetensors")):
        raise Error(f"{folder} was saved with distributed_checkpoint=True. Save the model again without that.")
    if (folder / CONFIG).exists() and (named := read_json(folder / CONFIG).get("transformers_weights")):
        return _member(folder, named, CONFIG)
    for file in (file for file in (folder / _SINGLE, folder / _INDEX) if file.exists()):
        return file
    files = sorted(file for file in folder.glob("*.safetensors") if file.name != ADAPTER_WEIGHTS)
    if any(map(_is_shard, files)):
        raise Error(f"The model in {folder} is incomplete: it has {listed(x.name for x in files)} but no {_INDEX}.")
    if len(files) > 1 or (files and any(folder.glob("pytorch_model.bin*"))):
        raise Error(f"{folder} has no {_SINGLE}. Name the file that holds the model: {listed(x.name for x in files)}.")
    return files[0] if files else None


def is_entry(path: Path) -> bool:
    return path.is_file() and path.name.endswith((".safetensors", ".safetensors.index.json"))


def read_weights(entry: Path) -> dict[str, FileTensor]:
    """The tensors of a safetensors file, or of all the files that an index lists."""
    if not is_entry(entry):
        raise Error(f"{entry} is not a safetensors file. No pickles are read.")
    if _is_shard(entry):
        raise Error(f"{entry} is one shard of a model, so the rest would stay random. Name the folder that has all.")
    if entry.suffix == ".safetensors":
        return _tensors_in(entry)
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise Error(f"{entry} is damaged: it has no weight_map.")
    weights: dict[str, FileTensor] = {}
    for name in sorted(set(weight_map.values())):
        weights |= _tensors_in(_member(entry.parent, name, entry.name))
    for key in (key for key in weight_map if key not in weights):
        raise Error(f"The model in {entry.parent} is incomplete: {weight_map[key]} lacks {key}, which its index lists.")
    return weights


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error}") from None


def _is_shard(file: Path) -> bool:
    return bool(re.search(r"-\d+-of-\d+$", file.stem)) and not re.search(r"-of-0*1$", file.stem)


def _member(folder: Path, name: object, listed_in: str) -> Path:
    file = folder / str(name)
    if file.parent != folder or not file.is_file():
        raise Error(f"The model in {folder} is incomplete: {listed_in} lists {name}, which is not in the folder.")
    return file


def _tensors_in(file: Path) -> dict[str, FileTensor]:
    with _open(file) as opened:
        slices = ((key, opened.get_slice(key)) for key in opened.keys())  # noqa: SIM118
        return {key: FileTensor(file, key, tuple(x.get_shape()), x.get_dtype()) for key, x in slices}


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise Error(f"{file} is truncated or damaged: {error}") from None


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


def converted(
    weights: Mapping[str, FileTensor], model: Any, wanted: dict[str, torch.Tensor]
) -> tuple[dict[str, Weight], list[Any]]:
    """The weights after the model's renamings and conversions, such as the stacking of experts, and the rules used."""
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Weight] = {}
    groups: dict[str, list[tuple[str, FileTensor]]] = {}
    for key in sorted(weights, key=library.dot_natural_key):
        new, pattern = library.rename_source_key(key, renamings, converters, prefix, wanted)
        if new not in wanted and key in wanted:
            new, pattern = library.rename_source_key(key, [], [], prefix, wanted)
        if pattern is None or new not in wanted:
            found[new] = weights[key]
        else:
            groups.setdefault(new, []).append((pattern, weights[key]))

    def convert(target: str, read: Callable[[FileTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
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
        real = functools.partial(convert, target, FileTensor.read)
        found |= {key: _Converted(key, tuple(x.shape), group[0][1].code, real) for key, x in shapes.items()}
    return found, [rule for rule in rules if rule.was_used()]


def wider_dtype(model: Any, key: str, tensor: torch.Tensor) -> torch.dtype | None:
    """A model in half precision may keep some weights in float32, which only `from_pretrained` sees to."""
    plan: dict[str, torch.dtype] = model._get_dtype_plan(tensor.dtype)
    return next((dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), key)), None)
